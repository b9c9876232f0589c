"""The data of a profile, and the sample of it that is checked against the reference."""

from collections.abc import Mapping
from math import prod

from kernelserve_api.dtypes import DType
from kernelserve_api.enums import ReduceTensorOp as Op
from kernelserve_api.operands import Array
from kernelserve_api.quantization import SCALES, Quantization
from kernelserve_api.requests import OperationRequest, ProfileRequest
from kernelserve_api.requests.distributions import HistogramRequest
from kernelserve_api.requests.operations import GroupnormRequest, ReduceRequest
from kernelserve_api.requests.profile import ProblemRequest
from kernelserve_api.requests.training import (
    RUNNING,
    BackwardRequest,
    BatchnormBackwardRequest,
    BatchnormRequest,
    GroupnormBackwardRequest,
    WeightedRequest,
)
from kernelserve_api.views import Lengths, resolve_axes, resolve_axis
from kernelserve_kernels.engine.builder import count_functions
from kernelserve_kernels.ir.arithmetic import Arithmetic
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.formulas import Expression, Noise
from kernelserve_kernels.ir.views import View
from kernelserve_kernels.reference import Expected, expect

SAMPLE_SIZE = 2**19
"""How many elements of x are checked, unless one slice has more. Long chains get fewer."""


class Workload:
    def __init__(self, profile: ProfileRequest) -> None:
        self.request = request = profile.request()
        self._shape = shape = profile.shape
        self._spanned = _spanned_axes(request, len(shape))
        self._picks = _spread(
            shape, self._spanned, SAMPLE_SIZE // max(1, count_functions(request) // 2)
        )
        self.reference_bytes = _reference_bytes(request, profile.dtype, prod(map(len, self._picks)))
        """The host memory that checking the sample takes."""
        self.tensors = inputs_of(profile)

    def noise(self, field: str) -> Noise | Expression:
        """Each slice adds to dgamma, so dy is 0 outside the sample, which then gives all of it."""
        values = self._noise(field)
        if field == "dy" and "dgamma" in self.request.output_names:
            for axis, (pick, length) in enumerate(zip(self._picks, self._shape, strict=True)):
                if len(pick) < length:
                    values = Arithmetic()("where", _marks(pick, axis, self._shape), values, False)
        return values

    def _noise(self, field: str) -> Noise | Expression:
        """Values that keep the results finite and telling."""
        request, dtype = self.request, self.tensors[field].dtype
        seed = request.tensor_fields.index(field) << 48
        if dtype is DType.BOOL:
            return Arithmetic()("gt", Noise(seed, -1, 1), 0)
        if not dtype.is_float:
            return Noise(seed, -120 if dtype.is_signed else 0, 120)
        if field == "running_var":
            return Noise(seed, 0.5, 1.5)
        if field == "scale":
            return Noise(seed, 0.01, 0.02)
        if isinstance(request, ReduceRequest) and request.op in (Op.MUL, Op.MUL_NO_ZEROS):
            spread = prod(self._shape[axis] for axis in self._spanned) ** -0.5 / 2
            return Noise(seed, 1 - spread, 1 + spread)
        # Positive values lie in the domain of every device function.
        is_chained = any(getattr(request, name) for name in request.chain_fields)
        return Noise(seed, 0.5, 1.5) if is_chained else Noise(seed, -1, 1)

    def sample(self, name: str, tensor: Descriptor) -> View:
        """The part of an input or an output that belongs to the sampled slices."""
        # The axes on which a tensor shrinks with x are x's, and come in the same order.
        thinned = (pick for pick, n in zip(self._picks, self._shape, strict=True) if len(pick) < n)
        shape = _shape_of(self.request, name, tuple(map(len, self._picks)))
        lengths = zip(shape, tensor.shape, strict=True)
        return View.of(tensor).slice([next(thinned) if m < n else range(n) for m, n in lengths])

    def expected(self, samples: Mapping[str, Array]) -> dict[str, Expected]:
        request = self.request
        options = request.model_dump(exclude=set(request.tensor_fields), exclude_unset=True)
        return expect(request.operation, **options, **samples)


def inputs_of(problem: ProblemRequest) -> dict[str, Descriptor]:
    request = problem.request()
    return {
        field: Descriptor.contiguous(
            field,
            DType.FLOAT32 if field in (*SCALES, *RUNNING) else problem.dtype,
            _shape_of(request, field, problem.shape),
        )
        for field in problem.generated
    }


def _quantization(request: OperationRequest) -> Quantization | None:
    return request if isinstance(request, Quantization) else getattr(request, "quantize", None)


def _shape_of(request: OperationRequest, name: str, x_shape: Lengths) -> Lengths:
    """That of an input or an output."""

    def spanned_by(fields: object) -> Lengths:
        return tuple(x_shape[axis] for axis in _axes_of(fields, len(x_shape)))

    if name in ("gamma", "beta", *RUNNING):
        if isinstance(request, WeightedRequest):
            return request.output_shape("dgamma", x_shape)
        if isinstance(request, GroupnormRequest):
            return (x_shape[request.channel_axis],)
        return spanned_by(request)
    if name in SCALES and (quantization := _quantization(request)):
        return quantization.scale_shape(x_shape) if name == "scale" else spanned_by(quantization)
    if name == "prior" or name in request.output_names:
        return request.output_shape("y" if name == "prior" else name, x_shape)
    return x_shape


def _reference_bytes(request: OperationRequest, dtype: DType, size: int) -> int:
    """The reference holds several arrays of the sample's size, in a wider type than its own."""
    is_chained = any(getattr(request, name) for name in request.chain_fields)
    arrays = 18 if is_chained or isinstance(request, BackwardRequest) else 14
    if isinstance(request, ReduceRequest) and not request.pre and size > SAMPLE_SIZE:
        arrays = 4  # The sample is one long slice, so the outputs are tiny.
    return size * arrays * (16 if dtype is DType.FLOAT64 else 8)


def _axes_of(fields: object, rank: int) -> tuple[int, ...]:
    return tuple(sorted(resolve_axes(getattr(fields, "axes", ()), rank)))


def _spanned_axes(request: OperationRequest, rank: int) -> tuple[int, ...]:
    """The axes of x that a sample must take whole."""
    if isinstance(request, BatchnormRequest | BatchnormBackwardRequest):
        return tuple(axis for axis in range(rank) if axis not in request.weight_axes(rank))
    if isinstance(request, GroupnormRequest | GroupnormBackwardRequest):
        return tuple(range(min(1, resolve_axis(request.channel_axis, rank, "channel_axis")), rank))
    if isinstance(request, HistogramRequest) and request.range is None:
        return tuple(range(rank))  # The edges depend on every element.
    return tuple(sorted({*_axes_of(request, rank), *_axes_of(_quantization(request), rank)}))


def _spread(shape: tuple[int, ...], spanned: tuple[int, ...], most: int) -> list[range]:
    """Evenly spaced indices on each other axis, up to the last, where kernels tend to go wrong."""
    picks = [range(length) for length in shape]
    while prod(map(len, picks)) > most:
        others = [axis for axis, pick in enumerate(picks) if axis not in spanned and len(pick) > 1]
        if not others:
            break
        longest = max(others, key=lambda axis: len(picks[axis]))
        # A step that is a power of three visits every position within a tile.
        picks[longest] = picks[longest][::-3][::-1]
    return picks


def _marks(pick: range, axis: int, shape: tuple[int, ...]) -> View:
    """True where the index on `axis` is one that `_spread` picked. It is nothing but padding."""
    nothing = View.of(Descriptor.contiguous("dy", DType.BOOL, (0,)))
    runs = nothing.pad([(0, 1)], 1).broadcast((len(pick), 1)).pad([(0, 0), (pick.step - 1, 0)], 0)
    end = len(pick) * pick.step
    line = runs.reshape([end]).slice([range(end - shape[axis], end)])
    return line.reshape([shape[axis]] + [1] * (len(shape) - axis - 1)).broadcast(shape)
