"""Elementwise work: map, gather and fill are one kernel with different inputs and chains."""

from abc import abstractmethod
from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple, Self

from kernelserve_api.errors import InvalidRequest, brief
from kernelserve_kernels.ir.descriptor import BUFFER_ALIGNMENT, Descriptor, row_major_strides
from kernelserve_kernels.ir.plan import Arguments, Kernel, Parameter, Plan
from kernelserve_kernels.ir.problems import Map, Noise
from kernelserve_kernels.ir.views import Extent, View
from kernelserve_kernels.planners.registry import Pinned, Planner, register

INSTANCE = "elementwise"
"""The name of the only instance."""

MAX_DEPTH = 6
"""The most stages that one kernel reads through: a GPU takes 4 KiB of arguments."""

_MAX_RANK = 12
_SHALLOW_RANK = 4
_THREADS = 256
_MAX_BLOCKS = (2**32 - 1) // _THREADS
_CPU_PATCH_SIDE = 128
_MIN_TRANSPOSED_LENGTH = 16  # of both axes; shorter ones would leave most of a patch empty


class _Patches(NamedTuple):
    """A `Transposed` input: its type, its fields, and how many patches cover it."""

    cpp_type: str
    words: Arguments
    total: int

    @classmethod
    def of(cls, x: View | Noise, side: int) -> Self | None:
        """None unless `x` is strided, and has its unit stride on another axis than the last."""
        tensor = x.without_reshape().descriptor() if isinstance(x, View) else None
        if tensor is None:
            return None
        merged = View.of(tensor).top.merged_axes()
        spacings = row_major_strides([axis.length for axis in merged])
        axes = [(axis.length, axis.stride, gap) for axis, gap in zip(merged, spacings, strict=True)]
        down = next((axis for axis in axes[:-1] if axis[1] == 1), None)
        if down is None or len(axes) > _SHALLOW_RANK or abs(axes[-1][1]) <= 1:
            return None
        square = [axes[-1], down]
        others = [axis for axis in axes[::-1] if axis not in square]
        others += [(1, 0, 0)] * (_SHALLOW_RANK - len(axes))
        counts = [-(-axis[0] // side) for axis in square] + [axis[0] for axis in others]
        if min(axis[0] for axis in square) < _MIN_TRANSPOSED_LENGTH or prod(counts) > _MAX_BLOCKS:
            return None
        words = (tensor, list(zip(square + others, counts, strict=True)))
        return cls(f"Transposed<X, {side}, {_SHALLOW_RANK}>", words, prod(counts))


def is_transposed(tensor: Descriptor) -> bool:
    """Whether a copy of the tensor would be made in patches, and so quickly."""
    return _Patches.of(View.of(tensor), _CPU_PATCH_SIDE) is not None


class _Elementwise(Planner[Map]):
    def solve(self, plan: Plan, problem: Map, instance: Pinned) -> str:
        if instance not in (None, INSTANCE):
            message = f"instance: map has only {INSTANCE!r}, not {brief(instance)}"
            raise InvalidRequest(message, field="instance")
        self._launch(plan, problem)
        return INSTANCE

    def instances(self) -> Mapping[str, Mapping[str, Any]]:
        return {INSTANCE: {}}

    @abstractmethod
    def _launch(self, plan: Plan, problem: Map) -> None: ...


@register(Map, "gpu")
class GpuElementwise(_Elementwise):
    def _launch(self, plan: Plan, problem: Map) -> None:
        patches = _Patches.of(problem.x, side=32 if problem.x.dtype.itemsize == 8 else 64)
        parameters, arguments = _describe(problem, patches)
        if patches:
            kernel = Kernel.of("elementwise/transpose.hip", **parameters, THREADS=_THREADS)
            plan.launch(kernel, arguments, patches.total, _THREADS)
            return
        lanes = BUFFER_ALIGNMENT // max(problem.x.dtype.itemsize, problem.y.dtype.itemsize)
        # A chain is inlined once for each element that a thread holds, so narrow types hold fewer.
        packs = 4 if lanes <= 4 and _is_dense(problem.x) else 2
        kernel = Kernel.of(
            "elementwise/gpu.hip", **parameters, THREADS=_THREADS, PACKS=packs, LANES=lanes
        )
        tiles = -(-problem.y.size // (_THREADS * packs * lanes))
        plan.launch(kernel, arguments, min(tiles, _MAX_BLOCKS), _THREADS)


@register(Map, "cpu")
class CpuElementwise(_Elementwise):
    def _launch(self, plan: Plan, problem: Map) -> None:
        patches = _Patches.of(problem.x, side=_CPU_PATCH_SIDE)
        parameters, arguments = _describe(problem, patches)
        task_size = 2**16 if problem.only_moves else 2**13
        touched_bytes = problem.y.size * problem.x.dtype.itemsize + problem.y.nbytes
        overflows_cache = touched_bytes >= plan.facts.usable_cache_bytes
        # The rows of a patch share their first and last lines with other patches.
        streams = overflows_cache and not patches and not problem.only_moves
        kernel = Kernel.of(
            "elementwise/cpu.cpp", **parameters, TASK_SIZE=task_size, STREAMING=streams
        )
        plan.launch(
            kernel, arguments, patches.total if patches else -(-problem.y.size // task_size)
        )


def _describe(problem: Map, patches: _Patches | None) -> tuple[dict[str, Parameter], Arguments]:
    """The parameters and the `Args` of `elementwise/mapping.h`."""
    x, y = problem.x, problem.y
    source: Arguments
    if isinstance(x, Noise):
        input_type, source = "Noise", (x.seed, float(x.low), float(x.high))
    elif patches:
        input_type, source = patches.cpp_type, patches.words
    else:
        input_type, source = ("Dense<X>", x.descriptor()) if _is_dense(x) else _staged(x)
    types: dict[str, Parameter] = {"X": x.dtype, "Value": problem.acc, "Y": y.dtype}
    if problem.only_moves:
        # As integers, the elements keep their bits, and types of one size share a kernel.
        types = dict.fromkeys(types, f"u{8 * y.dtype.itemsize}")
    parameters: dict[str, Parameter] = {
        **types,
        "Input": input_type,
        "Head": problem.head.cpp_type,
        "Tail": problem.tail.cpp_type,
        "HAS_SINE": problem.sine is not None,
        "FAST_SINE": problem.sine is not None and problem.tail.fast,
    }
    return parameters, (y, problem.sine, y.size, problem.head.words, problem.tail.words, source)


def _is_dense(x: View | Noise) -> bool:
    tensor = x.descriptor() if isinstance(x, View) else None
    return (
        tensor is not None
        and tensor.is_contiguous
        and tensor.offset * tensor.dtype.itemsize % BUFFER_ALIGNMENT == 0
    )


def _staged(view: View) -> tuple[str, Arguments]:
    """The type and the fields of a `Staged`. Two capacities keep the compiles few."""
    stages = [(stage, stage.merged_axes() or [Extent.whole(1, 0)]) for stage in view.stages]
    is_shallow = len(stages) == 1 and len(stages[0][1]) <= _SHALLOW_RANK
    depth, rank = (1, _SHALLOW_RANK) if is_shallow else (MAX_DEPTH, _MAX_RANK)
    index = "u32" if all(stage.size < 2**32 for stage in view.stages) else "u64"
    unused_axis = Extent.whole(0, 0)
    unused_stage = (0, 0, 0, [unused_axis] * rank)
    fields = [
        (len(axes), stage.offset, stage.fill, axes[::-1] + [unused_axis] * (rank - len(axes)))
        for stage, axes in stages
    ]
    start = Descriptor.contiguous(view.buffer, view.dtype, (0,))
    return (
        f"Staged<X, {index}, {depth}, {rank}>",
        (start, len(stages), fields + [unused_stage] * (depth - len(stages))),
    )
