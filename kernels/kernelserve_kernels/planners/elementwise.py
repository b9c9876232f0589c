"""Elementwise work: map, gather and fill are one kernel with different inputs and formulas."""

from dataclasses import replace

from kernelserve_api.dtypes import DType
from kernelserve_api.errors import LimitExceeded
from kernelserve_kernels.ir.arithmetic import Arithmetic
from kernelserve_kernels.ir.descriptor import BUFFER_ALIGNMENT, ceil_div, cpp_type
from kernelserve_kernels.ir.formulas import LONG_FORMULA, Formula, Source, is_broadcast
from kernelserve_kernels.ir.plan import (
    MAX_GRID_THREADS,
    Fields,
    Kernel,
    Parameter,
    Plan,
    tuple_fields,
    tuple_type,
)
from kernelserve_kernels.ir.problems import Map
from kernelserve_kernels.ir.views import View
from kernelserve_kernels.planners.gathers import gather, strided
from kernelserve_kernels.planners.inputs import CPU_PATCH_SIDE, MAX_DEPTH, read_input
from kernelserve_kernels.planners.registry import SingleInstancePlanner, register

_THREADS = 256
_MAX_BLOCKS = MAX_GRID_THREADS // _THREADS
_MAX_GPU_SIZE = 2**40  # elements, which no GPU holds; a plan has a launch for each _MAX_BLOCKS
_FEW_NUMBERS = 128  # which leave room among the arguments for a view of MAX_DEPTH stages


class _Mapping:
    """The parameters and the `Args` of `elementwise/mapping.h`."""

    def __init__(self, plan: Plan, problem: Map) -> None:
        y, tail = problem.y, problem.tail
        x = Arithmetic().read(problem.x)
        head, sources = Formula.of(x)
        self.length = head.length + tail.length
        self.only_moves = not self.length and isinstance(sources[0], View) and x.dtype is y.dtype
        streamed = [source for source in sources if not is_broadcast(source)] or sources
        self.sizes = [source.dtype.itemsize for source in streamed]
        """Of the elements that come from memory. Those of a broadcast come from a cache."""
        types = [cpp_type(source.dtype) for source in sources]
        value, result = x.held if x.held.itemsize >= 4 else DType.INT32, y.dtype
        if self.only_moves:
            # As integers, the elements keep their bits, and types of one size share a kernel.
            value = result = DType(f"uint{8 * y.dtype.itemsize}")
            head, types = Formula(), [cpp_type(value)]
        is_alone = len(sources) == 1 and len(head.fields) < _FEW_NUMBERS
        side = CPU_PATCH_SIDE if plan.facts.family == "cpu" else 32 if self.sizes[0] == 8 else 64
        inputs = [
            read_input(_within_reach(plan, source, is_alone), type_, side if is_alone else 0)
            for source, type_ in zip(sources, types, strict=True)
        ]
        plan.expect_slowness(sum(each.slowness for each in inputs) * head.effort)
        self.patches = inputs[0].patches
        self.is_dense = all(each.cpp_type.startswith("Dense") for each in inputs)
        self.parameters: dict[str, Parameter] = {
            "Inputs": tuple_type(each.cpp_type for each in inputs),
            "Value": value,
            "Y": result,
            "Head": head.cpp_type,
            "Tail": tail.cpp_type,
            "HAS_SINE": problem.sine is not None,
            "FAST_SINE": problem.sine is not None and problem.fast,
        }
        self.fields: Fields = {
            "y": y,
            "sine": problem.sine,
            "size": y.size,
            "head": head.fields,
            "tail": tail.fields,
            "inputs": tuple_fields([each.fields for each in inputs]),
        }


@register(Map, "gpu")
class GpuElementwise(SingleInstancePlanner[Map]):
    instance = "elementwise"

    def launch(self, plan: Plan, problem: Map) -> None:
        if (size := problem.y.size) > _MAX_GPU_SIZE:
            raise LimitExceeded(f"a GPU writes at most {_MAX_GPU_SIZE} elements, not {size}")
        mapping = _Mapping(plan, problem)
        parameters, fields = mapping.parameters | {"THREADS": _THREADS}, mapping.fields
        if mapping.patches:
            kernel = Kernel.of("elementwise/transpose.hip", **parameters)
            plan.launch(kernel, mapping.patches, _THREADS, first_block=0, **fields)
            return
        lanes = BUFFER_ALIGNMENT // max(*mapping.sizes, problem.y.dtype.itemsize)
        # How many vectors a thread holds. A formula is inlined once for each of their elements.
        packs = 4 if lanes <= 4 and mapping.is_dense and len(mapping.sizes) == 1 else 2
        packs = 1 if mapping.length > LONG_FORMULA or len(mapping.sizes) > 4 else packs
        kernel = Kernel.of("elementwise/gpu.hip", **parameters, PACKS=packs, LANES=lanes)
        tiles = ceil_div(size, _THREADS * packs * lanes)
        for first in range(0, tiles, _MAX_BLOCKS):
            blocks = min(tiles - first, _MAX_BLOCKS)
            plan.launch(kernel, blocks, _THREADS, first_block=first, **fields)


@register(Map, "cpu")
class CpuElementwise(SingleInstancePlanner[Map]):
    instance = "elementwise"

    def launch(self, plan: Plan, problem: Map) -> None:
        mapping = _Mapping(plan, problem)
        task_size = 2**16 if mapping.only_moves else 2**13
        touched_bytes = problem.y.size * sum(mapping.sizes) + problem.y.nbytes
        overflows_cache = touched_bytes >= plan.facts.usable_cache_bytes
        # The rows of a patch share their first and last lines with other patches.
        streams = overflows_cache and not mapping.patches and not mapping.only_moves
        kernel = Kernel.of(
            "elementwise/cpu.cpp", **mapping.parameters, TASK_SIZE=task_size, STREAMING=streams
        )
        tasks = mapping.patches or ceil_div(problem.y.size, task_size)
        plan.launch(kernel, tasks, first_block=0, **mapping.fields)


def _within_reach(plan: Plan, x: Source, is_alone: bool) -> Source:
    """A view with few enough stages to fit a kernel's arguments. The others are gathered."""
    if isinstance(x, View) and x.below and not is_alone:
        return View.of(strided(plan, x))
    while isinstance(x, View) and len(x.stages) > MAX_DEPTH:
        top, *below = x.stages[-MAX_DEPTH:]
        lowest = gather(plan, replace(x, top=top, below=tuple(below)))
        x = replace(x, buffer=lowest.buffer, below=x.below[:-MAX_DEPTH])
    return x
