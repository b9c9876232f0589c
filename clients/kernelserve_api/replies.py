"""What the service answers. Fields that a later release adds are ignored."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, SupportsIndex, TypeAlias, overload

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, PlainValidator, WithJsonSchema
from typing_extensions import TypedDict

from kernelserve_api.dtypes import DType
from kernelserve_api.fields import NON_FINITE

_NUMBER = WithJsonSchema(
    {"anyOf": [{"type": "number"}, {"type": "string", "enum": list(NON_FINITE)}]}
)
AnyFloat = Annotated[float, _NUMBER]
AnyNumber = Annotated[int | float, _NUMBER]
NumpyDType = Annotated[
    np.dtype[Any],
    PlainValidator(lambda value: DType.parse(value).numpy, json_schema_input_type=DType),
    PlainSerializer(DType.of, return_type=DType),
]


class Reply(BaseModel):
    model_config = ConfigDict(
        frozen=True, use_attribute_docstrings=True, ser_json_inf_nan="strings"
    )

    def __getitem__(self, field: str) -> Any:
        """Allows `reply["field"]`, so that code written for the JSON reply works too."""
        return self.__dict__[field]


class Run(Reply):
    """How an operation ran."""

    device: str
    instance: str
    """Names the whole plan. The same release and device accept it back for the same problem."""
    cache: Literal["compiled", "disk", "memory"]
    """The slowest source among the kernels used."""
    kernel_ms: float
    """Device time, without transfers or compilation."""


@dataclass(frozen=True, slots=True)
class Result:
    """An operation's outputs by name: arrays, torch tensors, or `RemoteTensor`s where kept."""

    outputs: dict[str, Any]
    run: Run


@dataclass(frozen=True, slots=True)
class BatchResult:
    """A batch's outputs by `step.output`, and each step's run."""

    outputs: dict[str, Any]
    runs: dict[str, Run]


class Summary(Reply):
    """A resident tensor in brief. The statistics skip NaN, and are null for an empty tensor."""

    dtype: NumpyDType
    shape: tuple[int, ...]
    min: AnyNumber | None
    max: AnyNumber | None
    mean: AnyFloat | None
    nan_count: int
    text: str
    """The values at the tensor's edges."""

    def __str__(self) -> str:
        return self.text


class TensorGroup(TypedDict):
    """The resident tensors of one type and shape."""

    dtype: str
    shape: list[int]
    count: int
    bytes: int


class Residents(TypedDict):
    """All that is resident on one replica, the group with the most bytes first."""

    count: int
    bytes: int
    tensors: list[TensorGroup]


class Replica(TypedDict):
    name: str
    device: str
    ready: bool


class Replicas(TypedDict):
    replicas: list[Replica]


class Instance(Reply):
    """A named kernel instance."""

    name: str
    operation: str
    parameters: dict[str, Any]


class InstanceList(Reply):
    instances: list[Instance]


class Instances(list[Instance]):
    """A list of instances. As with the JSON reply, `["instances"]` also gives the list."""

    @overload
    def __getitem__(self, key: SupportsIndex) -> Instance: ...
    @overload
    def __getitem__(self, key: slice | Literal["instances"]) -> list[Instance]: ...
    def __getitem__(self, key: Any) -> Any:
        return self if isinstance(key, str) and key == "instances" else super().__getitem__(key)


class ProfileResult(Reply):
    """One instance's speed and accuracy on the profiled problem."""

    instance: str
    kernel_ms: AnyFloat
    gb_per_s: AnyFloat
    copy_share: AnyFloat
    """Its rate over that of a plain copy."""
    max_error: AnyFloat
    ok: bool


class ProfileProgress(ProfileResult):
    """A line of a streamed profile: the result that has just been measured."""

    done: int
    total: int


class Profile(Reply):
    """A profile's results, fastest first. It is also the last line of a streamed profile."""

    device: str
    copy_gb_per_s: AnyFloat
    default: str
    """The instance that ran when none was pinned."""
    complete: bool
    """False if the time limit left some instances untried."""
    results: list[ProfileResult]
    saved: str | None = None
    """The instance that `save` made the default."""


class LaunchRun(Run):
    """How a caller's program ran. `instance` is the name of its first kernel."""

    printed: str
    """By `printf`."""


class CompiledKernel(Reply):
    """What a kernel takes of a GPU. A figure that its target does not have is null."""

    name: str
    registers: int | None = None
    """A thread's vector registers."""
    shared_bytes: int | None = None
    """A block's static shared memory."""
    scratch_bytes: int | None = None
    """A thread's stack in device memory."""
    spills: int | None = None
    """Registers that did not fit."""
    assembly: str | None = Field(None, exclude_if=lambda text: text is None)


class Compilation(Reply):
    log: str
    kernels: list[CompiledKernel]


class ExplainedKernel(CompiledKernel):
    """A built-in kernel, and one launch of it."""

    source: str
    grid: int
    block: int
    args: list[AnyNumber | str]
    """The fields of its `Args`, in order, as a `Launch` takes them."""


class Explanation(Reply):
    """The built-in kernels that a problem would run, in order."""

    arch: str
    instance: str
    log: str
    kernels: list[ExplainedKernel]


Status: TypeAlias = Literal["passed", "wrong", "compile_error", "launch_error", "fault", "timeout"]
Problem: TypeAlias = Literal["mismatch", "unwritten", "input_modified", "out_of_bounds"]


class Verdict(Reply):
    """How one variant of a program did. Only one that passed on a GPU has times."""

    defines: dict[str, int | float | str]
    status: Status
    message: str
    problems: list[Problem] = []
    max_abs_error: AnyFloat | None = None
    bias: AnyFloat | None = None
    """The mean of the output less what was expected, or of their magnitudes if that is larger."""
    kernel_ms: AnyFloat | None = None
    gb_per_s: AnyFloat | None = None
    copy_share: AnyFloat | None = None
    speedup: AnyFloat | None = None
    """Over the built-in or reference kernel."""
    kernels: list[CompiledKernel] = []
    printed: str = ""
    """By `printf`, in the run that failed, or else in the first."""


class Evaluation(Reply):
    """The variants that passed, fastest first, and then the rest. The status is the first's."""

    status: Status
    message: str
    device: str
    seed: int
    complete: bool
    """False if the time limit left some variants untried."""
    results: list[Verdict]


class Error(Reply):
    """The body of every failure."""

    error: str
    code: str
    field: str | None = None
    step: str | None = None


class TensorData(Reply):
    dtype: DType
    shape: tuple[int, ...]
    data: list[AnyNumber | bool] = Field(description="Flat, in row-major order.")


class TensorBase64(Reply):
    dtype: DType
    shape: tuple[int, ...]
    base64: str


class TensorId(Reply):
    id: str
    dtype: DType
    shape: tuple[int, ...]


class UploadId(TensorId):
    part_size: int
    """The most elements that a binary part may hold."""


class OperationReply(Reply):
    """The JSON reply of an operation. It describes the body; `formats` writes it."""

    outputs: dict[str, TensorData | TensorBase64 | TensorId]
    run: Run


class LaunchReply(OperationReply):
    """The JSON reply of a caller's program."""

    run: LaunchRun


class BatchReply(Reply):
    """The JSON reply of a batch."""

    outputs: dict[str, TensorData | TensorBase64 | TensorId]
    runs: dict[str, Run]
