"""Quantization, by itself and as the last step of a norm."""

from dataclasses import replace

from kernelserve_api.dtypes import DType
from kernelserve_api.errors import InvalidRequest
from kernelserve_api.quantization import Quantization
from kernelserve_api.requests.quantization import QuantizeRequest
from kernelserve_api.views import resolve_axes
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.normalizations import Normalization, Quantizer
from kernelserve_kernels.ir.problems import Map
from kernelserve_kernels.operations.normalization import weights
from kernelserve_kernels.operations.precision import accumulator
from kernelserve_kernels.operations.registry import operation
from kernelserve_kernels.operations.workspace import Workspace
from kernelserve_kernels.planners.gathers import fill
from kernelserve_kernels.planners.quantization import plain_quantizations
from kernelserve_kernels.planners.registry import solve


@operation(QuantizeRequest, Normalization, ("y", "scale"))
def quantize(request: QuantizeRequest, work: Workspace) -> Normalization | None:
    x = work.inputs["x"]
    y, acc = work.output("y", request.out_dtype, x.shape), accumulator(request, x.dtype)
    if (how := quantizer(request, work)) is None:
        return None
    main, *others = plain_quantizations(work.strided(work.view("x")), y, acc, how)
    for other in others:
        solve(work.plan, other)
    return main


def quantizer(fields: Quantization, work: Workspace) -> Quantizer | None:
    """Declare the output `scale`. If x is empty, that is all there is to do."""
    shape = work.inputs["x"].shape
    axes = tuple(sorted(resolve_axes(fields.axes, len(shape))))
    wanted, is_given = fields.scale_shape(shape), "scale" in work.inputs
    scale = _given_scale(work, wanted) if is_given else work.output("scale", DType.FLOAT32, wanted)
    smooth = weights(work, "smooth_scale", axes)
    if 0 in shape:
        if not is_given:
            fill(work.plan, scale, 0)
        return None

    # An axis that the scale lacks, or has once, gets a stride of 0.
    steps = [step * (length > 1) for length, step in zip(scale.shape, scale.strides, strict=True)]
    aligned = iter(([0] * len(wanted) + steps)[len(steps) :])
    strides = tuple(0 if axis in axes else next(aligned) for axis in range(len(shape)))
    group_stride = next(aligned, 0)
    return Quantizer(
        axes,
        fields.limit,
        replace(scale, shape=shape, strides=strides),
        is_given,
        smooth,
        group_size=fields.group_size if group_stride else None,
        group_stride=group_stride,
    )


def _given_scale(work: Workspace, wanted: tuple[int, ...]) -> Descriptor:
    """The kernels read the copy that is returned, so that y agrees with it to the last bit."""
    given = work.inputs["scale"]
    padded = ((1,) * len(given.shape) + wanted)[len(wanted) :]
    if any(length not in (1, full) for length, full in zip(given.shape, padded, strict=True)):
        raise InvalidRequest(
            f"scale has shape {list(given.shape)}, but must broadcast to {list(wanted)}, "
            "with one element for each slice or group",
            field="scale",
        )
    scale = work.output("scale", given.dtype, given.shape)
    if scale.size:
        solve(work.plan, Map(given, scale))
    return scale
