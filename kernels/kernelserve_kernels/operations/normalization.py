"""The part that the norms, softmax and quantization have in common."""

from kernelserve_api.dtypes import DType
from kernelserve_api.errors import InvalidRequest
from kernelserve_api.requests.operations import NormRequest
from kernelserve_api.views import Lengths
from kernelserve_kernels.ir.arithmetic import chain
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.normalizations import Norm, Normalization
from kernelserve_kernels.operations.precision import accumulator, float_result
from kernelserve_kernels.operations.workspace import Workspace


def normalization(
    norm: Norm,
    request: NormRequest,
    work: Workspace,
    axes: tuple[int, ...],
    out_dtype: DType | None = None,
    values: Descriptor | None = None,
) -> Normalization:
    """The problem with x and y alone. An operation adds its other tensors with `replace`.

    `out_dtype` and `values` take the place of the request's type and of its x.
    """
    x = work.inputs["x"]
    return Normalization(
        norm,
        x=values or work.strided(work.view("x")),
        y=work.output("y", out_dtype or float_result(request, x.dtype), x.shape),
        axes=tuple(sorted(axes)),
        acc=accumulator(request, x.dtype),
        post=chain(request.post, request.fast),
    )


def weights(work: Workspace, field: str, axes: tuple[int, ...]) -> Descriptor | None:
    """Gamma, beta or a smooth scale, broadcast to the shape of x."""
    if field not in work.inputs:
        return None
    given, shape = work.view(field), work.inputs["x"].shape
    aligned = given.reshape(aligned_shape(field, given.shape, shape, axes))
    return work.strided(aligned.broadcast(shape))


def aligned_shape(field: str, given: Lengths, shape: Lengths, axes: tuple[int, ...]) -> Lengths:
    """That of weights, with as many axes as x has."""
    slice_shape = tuple(shape[axis] for axis in axes)
    if given == slice_shape:
        return tuple(length if axis in axes else 1 for axis, length in enumerate(shape))
    if len(given) != len(shape) or any(
        length not in (1, wanted) for length, wanted in zip(given, shape, strict=True)
    ):
        raise InvalidRequest(
            f"{field} has shape {list(given)}, but must have shape {list(slice_shape)}, "
            f"that of axes {list(axes)} of x, or have rank {len(shape)} and broadcast "
            f"to {list(shape)}",
            field=field,
        )
    return given
