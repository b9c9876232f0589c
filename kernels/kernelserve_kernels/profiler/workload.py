"""The data of a profile, and the sample of it that is checked against the reference."""

from collections.abc import Mapping
from math import prod

from kernelserve_api.dtypes import DType
from kernelserve_api.enums import ReduceTensorOp as Op
from kernelserve_api.requests import OperationRequest, ProfileRequest
from kernelserve_api.requests.operations import GroupnormRequest, ReduceRequest
from kernelserve_api.tensors import Array
from kernelserve_api.views import resolve_axes, resolve_axis
from kernelserve_kernels.engine.builder import count_functions
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.formulas import Noise
from kernelserve_kernels.ir.views import View
from kernelserve_kernels.reference import Expected, expect

SAMPLE_SIZE = 2**19
"""How many elements of x are checked, unless one slice has more. Long chains get fewer."""

_WEIGHTS = ("gamma", "beta")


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
        self.tensors = {
            field: Descriptor.contiguous(field, profile.dtype, self._shape_of(field))
            for field in profile.generated
        }

    def noise(self, field: str) -> Noise:
        """Values that keep the results finite and telling."""
        request, dtype = self.request, self.tensors[field].dtype
        seed = request.tensor_fields.index(field) << 48
        if not dtype.is_float:
            return Noise(seed, -120 if dtype.is_signed else 0, 120)
        if isinstance(request, ReduceRequest) and request.op in (Op.MUL, Op.MUL_NO_ZEROS):
            spread = prod(self._shape[axis] for axis in self._spanned) ** -0.5 / 2
            return Noise(seed, 1 - spread, 1 + spread)
        # Positive values lie in the domain of every device function.
        is_chained = any(getattr(request, name) for name in request.chain_fields)
        return Noise(seed, 0.5, 1.5) if is_chained else Noise(seed, -1, 1)

    def sample(self, name: str, tensor: Descriptor) -> View:
        """The part of an input or an output that belongs to the sampled slices."""
        if name in _WEIGHTS:
            return View.of(tensor)
        picks = [
            range(tensor.shape[axis]) if axis in self._spanned else pick
            for axis, pick in enumerate(self._picks)
            if axis not in self._spanned or len(tensor.shape) == len(self._shape)
        ]
        return View.of(tensor).slice(picks)

    def expected(self, samples: Mapping[str, Array]) -> dict[str, Expected]:
        request = self.request
        options = request.model_dump(exclude=set(request.tensor_fields), exclude_unset=True)
        return expect(request.operation, **options, **samples)

    def _shape_of(self, field: str) -> tuple[int, ...]:
        request, shape = self.request, self._shape
        if field not in _WEIGHTS:
            return request.output_shape("y", shape) if field == "prior" else shape
        if isinstance(request, GroupnormRequest):
            return (shape[request.channel_axis],)
        return tuple(shape[axis] for axis in self._spanned)


def _reference_bytes(request: OperationRequest, dtype: DType, size: int) -> int:
    """The reference holds several arrays of the sample's size, in a wider type than its own."""
    arrays = 18 if any(getattr(request, name) for name in request.chain_fields) else 14
    if isinstance(request, ReduceRequest) and not request.pre and size > SAMPLE_SIZE:
        arrays = 4  # The sample is one long slice, so the outputs are tiny.
    return size * arrays * (16 if dtype is DType.FLOAT64 else 8)


def _spanned_axes(request: OperationRequest, rank: int) -> tuple[int, ...]:
    """The axes of x that a sample must take whole."""
    if isinstance(request, GroupnormRequest):
        return tuple(range(min(1, resolve_axis(request.channel_axis, rank, "channel_axis")), rank))
    return tuple(sorted(resolve_axes(getattr(request, "axes", ()), rank)))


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
