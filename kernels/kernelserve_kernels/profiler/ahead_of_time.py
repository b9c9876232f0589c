"""The kernels that a node is likely to need, found by planning typical requests with no device."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple, TypeAlias

from kernelserve_api.dtypes import DType
from kernelserve_kernels.devices.hip import wave_size_of
from kernelserve_kernels.devices.lane import GATE
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.facts import Facts
from kernelserve_kernels.ir.plan import Kernel
from kernelserve_kernels.operations import OPERATIONS, plan_request

Shape: TypeAlias = tuple[int, ...]

DTYPES = (DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16)

# How a problem is split depends on the size of the GPU, or of its partition, so try many.
_COMPUTE_UNITS = (2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384)
_CACHE_BYTES = (256 << 20, 4 << 20)  # one that holds a typical tensor, and one that does not
_WIDTHS = (64, 128, 256, 512, 768, 1024, 1280, 1536, 2048, 3072, 4096, 5120, 8192, 16384)
_QUANTIZED_WIDTHS = (768, 2048, 4096, 8192)
_TRAINED_WIDTHS = (768, 1024, 2048, 4096, 8192)
# MI300's matrix units take the fnuz type, and later GPUs' the other.
_QUANTIZED = ("int8", "float8_e4m3fn", "float8_e4m3fnuz")
_REDUCTIONS: tuple[dict[str, Any], ...] = (
    *({"op": op} for op in ("ADD", "AVG", "MIN", "MAX", "AMAX", "NORM2")),
    {"op": "MAX", "indices": "FLATTENED_INDICES"},
)
_REDUCED: tuple[tuple[Shape, Shape], ...] = (
    ((8192, 1024), (1,)),
    ((8192, 4096), (1,)),
    ((8192, 4096), (0,)),
    ((8192, 4096), (0, 1)),
)


class Typical(NamedTuple):
    operation: str
    tensors: Mapping[str, Shape]
    fields: Mapping[str, Any] = {}
    view: Sequence[Mapping[str, Any]] = ()

    def describe(self, dtype: DType) -> str:
        fields = (f"{name}={value}" for name, value in self.fields.items())
        others = (name for name in self.tensors if name != "x")
        return " ".join((self.operation, dtype.value, str(self.tensors["x"]), *others, *fields))


def typical_requests() -> Iterator[Typical]:
    for width in _WIDTHS:
        x, row = (8192, width), (width,)
        yield Typical("layernorm", {"x": x})
        yield Typical("layernorm", {"x": x, "gamma": row, "beta": row})
        yield Typical("rmsnorm", {"x": x, "gamma": row})
        yield Typical("softmax", {"x": x})
    for width in _TRAINED_WIDTHS:
        x, row = (8192, width), (width,)
        yield Typical("layernorm_backward", {"x": x, "dy": x, "gamma": row})
        yield Typical("rmsnorm_backward", {"x": x, "dy": x, "gamma": row})
        yield Typical("softmax_backward", {"x": x, "dy": x})
    for images, axis in (((64, 64, 56, 56), 1), ((64, 56, 56, 64), -1)):
        weighted, layout = {"x": images, "gamma": (64,)}, {"channel_axis": axis}
        others = dict.fromkeys(("beta", "running_mean", "running_var"), (64,))
        yield Typical("batchnorm", weighted | others, layout)
        yield Typical("batchnorm_backward", weighted | {"dy": images}, layout)
        yield Typical("groupnorm_backward", weighted | {"dy": images}, layout | {"groups": 32})
    yield Typical("softmax", {"x": (64, 131072)})
    for channels, side in ((320, 64), (640, 32), (1280, 16)):
        tensors = {"x": (2, channels, side, side), "gamma": (channels,), "beta": (channels,)}
        yield Typical("groupnorm", tensors, {"groups": 32})
    for fields in _REDUCTIONS:
        for shape, axes in _REDUCED:
            yield Typical("reduce", {"x": shape}, {**fields, "axes": axes})
    for step in ("exp", "sigmoid", "swish"):
        yield Typical("map", {"x": (8192, 4096)}, {"steps": [step]})
    for shape, axes in _REDUCED[1:]:
        yield Typical("describe", {"x": shape}, {"axes": axes})
        yield Typical("histogram", {"x": shape}, {"bins": 2048, "axes": axes})
        yield Typical("quantile", {"x": shape}, {"q": 0.99, "axes": axes})
    for shape in ((1024, 131072), (8, 131072)):
        yield Typical("logsumexp", {"x": shape}, {"axes": 1})
    yield Typical("compare", {"x": (8192, 4096), "expected": (8192, 4096)})
    for to in _QUANTIZED:
        yield Typical("quantize", {"x": (8192, 4096)}, {"out_dtype": to, "group_size": 128})
        for width in _QUANTIZED_WIDTHS:
            x, row = (8192, width), (width,)
            yield Typical("quantize", {"x": x}, {"out_dtype": to})
            yield Typical("rmsnorm", {"x": x, "gamma": row}, {"quantize": to})


def kernels_of(request: Typical, dtype: DType, gpus: list[Facts]) -> list[Kernel]:
    placeholders: dict[str, Any] = {name: {"id": name} for name in request.tensors}
    placeholders["x"]["view"] = list(request.view)
    model = OPERATIONS[request.operation].request.model_validate({**placeholders, **request.fields})
    tensors = {
        name: Descriptor.contiguous(name, dtype, shape) for name, shape in request.tensors.items()
    }
    plans = (plan_request(facts, model, tensors) for facts in gpus)
    return list(dict.fromkeys(launch.kernel for plan in plans for launch in plan.launches))


def gpus_of(architecture: str) -> list[Facts]:
    wave_size = wave_size_of(architecture)
    return [
        Facts("hip", "any", architecture, wave_size, units, cache_bytes, 1 << 40)
        for units, cache_bytes in product(_COMPUTE_UNITS, _CACHE_BYTES)
    ]


def common_kernels(
    architecture: str, operations: Collection[str] = OPERATIONS, dtypes: Collection[DType] = DTYPES
) -> dict[Kernel, str]:
    """Each kernel, with the first request that needs it."""
    gpus = gpus_of(architecture)
    kernels = {GATE: "start-up"}
    for dtype in dtypes:
        for request in typical_requests():
            if request.operation in operations:
                for kernel in kernels_of(request, dtype, gpus):
                    kernels.setdefault(kernel, request.describe(dtype))
    return kernels
