"""The two clients. Each pairs the shared calls with its way of sending."""

from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any, Generic, Self, overload

import httpx
from numpy.typing import DTypeLike

from kernelserve._client import calls
from kernelserve._client.batch import AsyncBatch, Batch
from kernelserve._client.endpoint import DEFAULT_TIMEOUT_S, Endpoint
from kernelserve._client.failures import DEFAULT_RETRIES
from kernelserve._client.operations import Operations, TensorLike
from kernelserve._client.outlines import stated
from kernelserve._client.remote import AsyncRemoteTensor, RemoteTensor, SenderT
from kernelserve._client.senders import AsyncSender, HttpT, Sender
from kernelserve._client.transfers import Progress
from kernelserve._client.uploads import Uploader, follow, follow_async
from kernelserve_api.errors import InvalidRequest, brief
from kernelserve_api.operands import Array
from kernelserve_api.replies import (
    BatchResult,
    Compilation,
    Evaluation,
    Explanation,
    Instances,
    Profile,
    ProfileProgress,
    Replicas,
    Residents,
    Result,
)
from kernelserve_api.requests import BatchRequest, OperationRequest
from kernelserve_api.requests.programs import EvaluateRequest, LaunchRequest, Program


class _BaseClient(Generic[SenderT, HttpT]):
    _sender_type: type[SenderT]

    def __init__(
        self,
        url: str | httpx.URL | None = None,
        token: str | None = None,
        *,
        timeout: float | httpx.Timeout | None = DEFAULT_TIMEOUT_S,
        retries: int = DEFAULT_RETRIES,
        progress: Progress | None = None,
        http_client: HttpT | None = None,
        replica: str | None = None,
    ) -> None:
        http: Any = http_client
        if http is not None:
            if not isinstance(http, kind := self._sender_type.stock_type):
                message = f"http_client: expected an httpx.{kind.__name__}, got {brief(http)}"
                raise InvalidRequest(message, field="http_client")
            url = url or str(http.base_url)
        endpoint = Endpoint(url, token, timeout, replica)
        self._sender: SenderT = self._sender_type(endpoint, retries, progress, http)
        self._uploader = Uploader(self._sender._abandon, progress, retries)
        self.url = endpoint.url

    def empty(self, shape: int | Sequence[int], dtype: DTypeLike = "float32") -> Array:
        """An array with undefined contents. Over a Unix socket, the service reads it in place."""
        outline = stated(shape, dtype)
        memory = self._sender.empty(prod(outline.shape) * outline.dtype.itemsize)
        return memory.view(outline.dtype.numpy).reshape(outline.shape)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.url!r})"


class Client(_BaseClient[Sender, httpx.Client], Operations[Any]):
    """A kernelserve service. Safe to share between threads.

    `url` and `token` default to KERNELSERVE_URL and KERNELSERVE_TOKEN. `timeout` is the longest
    silence, in seconds. `progress` is told how each body's transfer goes. An `http_client` does
    all the sending, with its own timeouts, and stays open when this client closes. `replica`, a
    name from `replicas()`, has a balancer send the calls there.
    """

    _sender_type = Sender

    @overload
    def run(self, request: OperationRequest | LaunchRequest) -> Result: ...
    @overload
    def run(self, request: BatchRequest) -> BatchResult: ...
    def run(self, request: OperationRequest | BatchRequest | LaunchRequest) -> Any:
        """Send a request model. The result has the outputs by name, and how they were made."""
        return self._sender.send(calls.run(request, partial(RemoteTensor, self._sender)))

    def _submit(self, model: type[OperationRequest], /, **fields: Any) -> Any:
        request = model(**fields)
        return calls.returned(request, self.run(request).outputs.values())

    def put(self, x: TensorLike, *, near: RemoteTensor | None = None) -> RemoteTensor:
        """Store a tensor on the device; with `near`, on the replica that holds that one.

        A large one goes in parts, so the service's limit on a body does not bound it.
        """
        return RemoteTensor(self._sender, follow(self._sender, self._uploader.put(x, near)))

    def batch(self) -> Batch:
        """Start gathering operations to run in one round trip."""
        return Batch(self._sender)

    def instances(self, operation: str | None = None) -> Instances:
        """The named kernel instances of one operation, or of all."""
        return self._sender.send(calls.instances(operation))

    def profile(
        self,
        operation: str,
        shape: Sequence[int],
        dtype: DTypeLike = "float32",
        *,
        progress: Callable[[ProfileProgress], object] | None = None,
        **fields: Any,
    ) -> Profile:
        """Check and time instances on data that the node makes. `progress` sees each result.

        `fields` are the operation's own, and `instances`, `save` and `time_limit_s`.
        """
        problem = {"operation": operation, "shape": shape, "dtype": dtype}
        return self._sender.send(calls.profile(problem | fields, progress))

    def launch(
        self,
        program: Program,
        *,
        keep: bool | Sequence[str] | None = None,
        seed: int | None = None,
        timeout_s: float | None = None,
    ) -> Any:
        """Run your own kernels. Returns their one output, or a tuple of all."""
        fields = {"keep": keep, "seed": seed, "timeout_s": timeout_s}
        return calls.launched(self.run(calls.with_program(LaunchRequest, program, fields)))

    def evaluate(
        self, program: Program, expected: Mapping[str, Any] | None = None, **fields: Any
    ) -> Evaluation:
        """Check and time your own kernels. `fields` are those of `EvaluateRequest`."""
        request = calls.with_program(EvaluateRequest, program, fields | {"expected": expected})
        return self._sender.send(calls.evaluate(request))

    def compile(
        self, source: str, defines: Mapping[str, Any] | None = None, **fields: Any
    ) -> Compilation:
        """The resources of your own kernels. `fields` are `arch`, `assembly` and `kernels`."""
        call = calls.compile_source(source=source, defines=defines, **fields)
        return self._sender.send(call)

    def explain(
        self, operation: str, shape: Sequence[int], dtype: DTypeLike = "float32", **fields: Any
    ) -> Explanation:
        """A problem's built-in kernels. `fields` are the operation's, `arch` and `assembly`."""
        problem = {"operation": operation, "shape": shape, "dtype": dtype}
        return self._sender.send(calls.explain(problem | fields))

    def device(self) -> dict[str, Any]:
        """What the node runs on. The keys may change between releases."""
        return self._sender.send(calls.device())

    def cache(self, *, kernels: bool = False) -> dict[str, Any]:
        """What the node has compiled. `kernels` lists each. The keys may change in a release."""
        return self._sender.send(calls.cache(kernels))

    def tensors(self) -> Residents:
        """The count and bytes of one replica's resident tensors, by type and shape."""
        return self._sender.send(calls.tensors())

    def replicas(self) -> Replicas:
        """Each replica's name and device, and whether it is ready."""
        return self._sender.send(calls.replicas())

    def close(self) -> None:
        self._sender.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(
    _BaseClient[AsyncSender, httpx.AsyncClient], Operations[Coroutine[Any, Any, Any]]
):
    """`Client` for asyncio: the same calls, awaited. Safe to share between tasks."""

    _sender_type = AsyncSender

    @overload
    async def run(self, request: OperationRequest | LaunchRequest) -> Result: ...
    @overload
    async def run(self, request: BatchRequest) -> BatchResult: ...
    async def run(self, request: OperationRequest | BatchRequest | LaunchRequest) -> Any:
        return await self._sender.send(calls.run(request, partial(AsyncRemoteTensor, self._sender)))

    async def _submit(self, model: type[OperationRequest], /, **fields: Any) -> Any:
        request = model(**fields)
        return calls.returned(request, (await self.run(request)).outputs.values())

    async def put(
        self, x: TensorLike, *, near: AsyncRemoteTensor | None = None
    ) -> AsyncRemoteTensor:
        stored = await follow_async(self._sender, self._uploader.put(x, near))
        return AsyncRemoteTensor(self._sender, stored)

    def batch(self) -> AsyncBatch:
        return AsyncBatch(self._sender)

    async def instances(self, operation: str | None = None) -> Instances:
        return await self._sender.send(calls.instances(operation))

    async def profile(
        self,
        operation: str,
        shape: Sequence[int],
        dtype: DTypeLike = "float32",
        *,
        progress: Callable[[ProfileProgress], object] | None = None,
        **fields: Any,
    ) -> Profile:
        problem = {"operation": operation, "shape": shape, "dtype": dtype}
        return await self._sender.send(calls.profile(problem | fields, progress))

    async def launch(
        self,
        program: Program,
        *,
        keep: bool | Sequence[str] | None = None,
        seed: int | None = None,
        timeout_s: float | None = None,
    ) -> Any:
        fields = {"keep": keep, "seed": seed, "timeout_s": timeout_s}
        return calls.launched(await self.run(calls.with_program(LaunchRequest, program, fields)))

    async def evaluate(
        self, program: Program, expected: Mapping[str, Any] | None = None, **fields: Any
    ) -> Evaluation:
        request = calls.with_program(EvaluateRequest, program, fields | {"expected": expected})
        return await self._sender.send(calls.evaluate(request))

    async def compile(
        self, source: str, defines: Mapping[str, Any] | None = None, **fields: Any
    ) -> Compilation:
        call = calls.compile_source(source=source, defines=defines, **fields)
        return await self._sender.send(call)

    async def explain(
        self, operation: str, shape: Sequence[int], dtype: DTypeLike = "float32", **fields: Any
    ) -> Explanation:
        problem = {"operation": operation, "shape": shape, "dtype": dtype}
        return await self._sender.send(calls.explain(problem | fields))

    async def device(self) -> dict[str, Any]:
        return await self._sender.send(calls.device())

    async def cache(self, *, kernels: bool = False) -> dict[str, Any]:
        return await self._sender.send(calls.cache(kernels))

    async def tensors(self) -> Residents:
        return await self._sender.send(calls.tensors())

    async def replicas(self) -> Replicas:
        return await self._sender.send(calls.replicas())

    async def aclose(self) -> None:
        await self._sender.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
