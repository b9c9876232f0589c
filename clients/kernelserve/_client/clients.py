"""The two clients. Each pairs the shared calls with its way of sending."""

from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any, Self, overload

import httpx
from numpy.typing import DTypeLike

from kernelserve._client import calls
from kernelserve._client.batch import AsyncBatch, Batch
from kernelserve._client.endpoint import DEFAULT_TIMEOUT_S, Endpoint
from kernelserve._client.failures import DEFAULT_RETRIES
from kernelserve._client.operations import Operations, TensorLike, one_or_all
from kernelserve._client.remote import AsyncRemoteTensor, RemoteTensor
from kernelserve._client.senders import AsyncSender, Sender
from kernelserve._client.transfers import Progress
from kernelserve_api.errors import InvalidRequest, brief
from kernelserve_api.replies import BatchResult, Instances, Profile, ProfileProgress, Result
from kernelserve_api.requests import BatchRequest, OperationRequest


class Client(Operations[Any]):
    """A kernelserve service. Safe to share between threads.

    `url` and `token` default to KERNELSERVE_URL and KERNELSERVE_TOKEN. `timeout` is the longest
    silence, in seconds. `progress` is told how each body's transfer goes. An `http_client` does
    all the sending, with its own timeouts, and stays open when this client closes.
    """

    def __init__(
        self,
        url: str | httpx.URL | None = None,
        token: str | None = None,
        *,
        timeout: float | httpx.Timeout | None = DEFAULT_TIMEOUT_S,
        retries: int = DEFAULT_RETRIES,
        progress: Progress | None = None,
        http_client: httpx.Client | None = None,
    ) -> None:
        endpoint = Endpoint(_url(url, http_client, httpx.Client), token, timeout)
        self._sender = Sender(endpoint, retries, progress, http_client)
        self._remote = partial(RemoteTensor, self._sender)
        self.url = endpoint.url

    @overload
    def run(self, request: OperationRequest) -> Result: ...
    @overload
    def run(self, request: BatchRequest) -> BatchResult: ...
    def run(self, request: OperationRequest | BatchRequest) -> Any:
        """Send a request model. The result has the outputs by name, and how they were made."""
        return self._sender.send(calls.run(request, self._remote))

    def _submit(self, model: type[OperationRequest], /, **fields: Any) -> Any:
        return one_or_all([*self.run(model(**fields)).outputs.values()])

    def put(self, x: TensorLike, *, near: RemoteTensor | None = None) -> RemoteTensor:
        """Store a tensor on the device; with `near`, on the replica that holds that one."""
        return self._sender.send(calls.put(x, near, self._remote))

    def batch(self) -> Batch:
        """Start gathering operations to run in one round trip."""
        return Batch(self.run)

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

    def device(self) -> dict[str, Any]:
        """What the node runs on. The keys may change between releases."""
        return self._sender.send(calls.facts("/v1/device"))

    def cache(self) -> dict[str, Any]:
        """What the node has compiled. The keys may change between releases."""
        return self._sender.send(calls.facts("/v1/cache"))

    def close(self) -> None:
        self._sender.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Client({self.url!r})"


class AsyncClient(Operations[Coroutine[Any, Any, Any]]):
    """`Client` for asyncio: the same calls, awaited. Safe to share between tasks."""

    def __init__(
        self,
        url: str | httpx.URL | None = None,
        token: str | None = None,
        *,
        timeout: float | httpx.Timeout | None = DEFAULT_TIMEOUT_S,
        retries: int = DEFAULT_RETRIES,
        progress: Progress | None = None,
        http_client: httpx.AsyncClient | None = None,
    ) -> None:
        endpoint = Endpoint(_url(url, http_client, httpx.AsyncClient), token, timeout)
        self._sender = AsyncSender(endpoint, retries, progress, http_client)
        self._remote = partial(AsyncRemoteTensor, self._sender)
        self.url = endpoint.url

    @overload
    async def run(self, request: OperationRequest) -> Result: ...
    @overload
    async def run(self, request: BatchRequest) -> BatchResult: ...
    async def run(self, request: OperationRequest | BatchRequest) -> Any:
        return await self._sender.send(calls.run(request, self._remote))

    async def _submit(self, model: type[OperationRequest], /, **fields: Any) -> Any:
        return one_or_all([*(await self.run(model(**fields))).outputs.values()])

    async def put(
        self, x: TensorLike, *, near: AsyncRemoteTensor | None = None
    ) -> AsyncRemoteTensor:
        return await self._sender.send(calls.put(x, near, self._remote))

    def batch(self) -> AsyncBatch:
        return AsyncBatch(self.run)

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

    async def device(self) -> dict[str, Any]:
        return await self._sender.send(calls.facts("/v1/device"))

    async def cache(self) -> dict[str, Any]:
        return await self._sender.send(calls.facts("/v1/cache"))

    async def aclose(self) -> None:
        await self._sender.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"AsyncClient({self.url!r})"


def _url(
    url: str | httpx.URL | None, http: object, kind: type[httpx.Client | httpx.AsyncClient]
) -> str | httpx.URL | None:
    """The URL that was given, or else that of the httpx client, which must be of this kind."""
    if http is None:
        return url
    if not isinstance(http, kind):
        message = f"http_client: expected an httpx.{kind.__name__}, got {brief(http)}"
        raise InvalidRequest(message, field="http_client")
    return url or str(http.base_url)
