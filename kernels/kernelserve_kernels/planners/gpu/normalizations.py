"""Launches for a normalization: whole rows, rows shared by blocks, or two passes."""

from collections.abc import Mapping
from math import inf, sqrt

import numpy as np

from kernelserve_api.dtypes import DType
from kernelserve_kernels.ir.descriptor import Descriptor, ceil_div
from kernelserve_kernels.ir.facts import Facts
from kernelserve_kernels.ir.normalizations import Norm, Normalization
from kernelserve_kernels.ir.plan import Argument, Fields, Kernel, Parameter, Plan
from kernelserve_kernels.planners.gpu import tiles
from kernelserve_kernels.planners.gpu.geometry import (
    ALONG_K,
    ALONG_M,
    BLOCK,
    Layout,
    divisor,
    operand,
)
from kernelserve_kernels.planners.gpu.tiles import MAX_COOPERATING_BLOCKS, Tile
from kernelserve_kernels.planners.quantization import solve_in_stages
from kernelserve_kernels.planners.registry import Pinned, Planner, register

_LOOKAHEAD_FROM_LENGTH = 512
_LOOKAHEAD_BYTES_PER_UNIT = 12 << 10

_BROADCAST = ("Gamma", "Beta", "Smooth", "Scale")

# The sizes of a norm's `Summary` and `Transform`, in accumulators.
_STATE_SIZES = {
    Norm.LAYER: (3, 5),
    Norm.RMS: (1, 5),
    Norm.SOFTMAX: (2, 2),
    Norm.LOG_SOFTMAX: (2, 2),
}


@register(Normalization, "gpu")
class GpuNormalizations(Planner[Normalization]):
    def solve(self, plan: Plan, problem: Normalization, instance: Pinned) -> str:
        tile = tiles.default_tile(problem) if instance is None else Tile.pinned(instance)
        if not tile.can_quantize(problem):
            return solve_in_stages(plan, problem, instance)
        _Launches(plan, problem, tile).add()
        return tile.name

    def instances(self) -> dict[str, dict[str, int]]:
        return {tile.name: tile.parameters for tile in tiles.listed_tiles()}

    def candidates(self, problem: Normalization, facts: Facts) -> list[str]:
        return list(dict.fromkeys(tile.name for tile in tiles.candidate_tiles(problem)))


class _Launches:
    def __init__(self, plan: Plan, problem: Normalization, tile: Tile) -> None:
        self._plan, self._problem, self._tile = plan, problem, tile
        self._rows = problem.x.size // problem.length
        self._row_tiles = ceil_div(self._rows, tile.rows)
        self._parts = ceil_div(problem.length, tile.length)

    def add(self) -> None:
        tile = self._tile
        # Blocks that wait for each other must fit on the device together.
        most_parts = min(MAX_COOPERATING_BLOCKS, tile.block, 2 * self._plan.facts.compute_units)
        if self._parts == 1:
            self._launch_tiles("whole", {})
        elif self._problem.norm is Norm.NONE:
            scratch: Fields = {"summaries": None, "transforms": None}
            self._launch_tiles("parts", {"SECOND_PASS": True}, **self._grid(), **scratch)
        elif tile.rows == 1 and self._parts <= most_parts and not tile.split:
            self._cooperate()
        else:
            self._take_two_passes()

    def _cooperate(self) -> None:
        slots = self._allocate_summaries()
        count = slots.nbytes // DType.INT32.itemsize
        clear = Kernel.of("gpu/norm/clear.hip", BLOCK=BLOCK)
        self._plan.launch(clear, ceil_div(count, BLOCK), BLOCK, words=slots, count=count)
        limit = {"MAX_PARTS": MAX_COOPERATING_BLOCKS}
        self._launch_tiles("cooperative", limit, parts=divisor(self._parts), slots=slots)

    def _take_two_passes(self) -> None:
        problem = self._problem
        summaries = self._allocate_summaries()
        transform_size = _STATE_SIZES[problem.norm][1]
        transforms = self._plan.allocate("transforms", problem.acc, (self._rows, transform_size))
        grid = self._grid()
        scratch: Fields = {"summaries": summaries, "transforms": transforms}

        self._launch_tiles("parts", {"SECOND_PASS": False}, **grid, **scratch)
        team = 8 if self._parts <= 32 else BLOCK if self._parts <= BLOCK else 1024
        block = max(team, BLOCK)
        parameters, fields = self._describe(vectorised=False)
        merge = Kernel.of("gpu/norm/merge.hip", BLOCK=block, TEAM=team, **parameters)
        blocks = ceil_div(self._rows, block // team)
        parts: Fields = {"parts": self._parts, "part_length": self._tile.length}
        self._plan.launch(merge, blocks, block, problem=fields, **parts, **scratch)
        self._launch_tiles("parts", {"SECOND_PASS": True}, **grid, **scratch)

    def _grid(self) -> Fields:
        return {"row_tiles": divisor(self._row_tiles), "parts": self._parts}

    def _lookahead(self) -> int:
        """How many blocks ahead a block prefetches, or 0 if tiles are small or not in one piece."""
        x, tile = self._problem.x, self._tile
        _, columns = Layout.split(x, self._problem.axes)
        is_in_one_piece = columns.axes == ((columns.size, 1),) and (
            tile.rows == 1 or (self._parts == 1 and x.is_contiguous)
        )
        if not is_in_one_piece or columns.size < _LOOKAHEAD_FROM_LENGTH:
            return 0
        tile_bytes = tile.rows * min(columns.size, tile.length) * x.dtype.itemsize
        return ceil_div(_LOOKAHEAD_BYTES_PER_UNIT * self._plan.facts.compute_units, tile_bytes)

    def _sure_columns(self) -> int:
        """How many of a thread's columns need no bounds test. This matters without vectors."""
        tile = self._tile
        is_half_full = self._parts == 1 and 2 * self._problem.length >= tile.length
        return tile.k_slice // 2 if is_half_full and tile.run(ALONG_K) == 1 else 0

    def _allocate_summaries(self) -> Descriptor:
        shape = (self._rows, self._parts, _STATE_SIZES[self._problem.norm][0])
        return self._plan.allocate("summaries", self._problem.acc, shape)

    def _launch_tiles(self, name: str, own: Mapping[str, Parameter], **fields: Argument) -> None:
        """Launch a block for each tile, with the kernel's `own` parameters and `fields` last."""
        tile = self._tile
        parameters, problem = self._describe(vectorised=True)
        kernel = Kernel.of(
            f"gpu/norm/{name}.hip",
            BLOCK=tile.block,
            M_CLUSTER=tile.m_cluster,
            K_CLUSTER=tile.k_cluster,
            M_SLICE=tile.m_slice,
            K_SLICE=tile.k_slice,
            M_RUN=tile.run(ALONG_M),
            K_RUN=tile.run(ALONG_K),
            VECTOR_DIM=tile.dim,
            SURE_COLUMNS=self._sure_columns(),
            **parameters,
            **own,
        )
        common: Fields = {"first_block": 0, "problem": problem, "lookahead": self._lookahead()}
        self._plan.launch(kernel, self._row_tiles * self._parts, tile.block, **common, **fields)

    def _describe(self, *, vectorised: bool) -> tuple[dict[str, Parameter], Fields]:
        """The parameters of `problem.h`, and the fields of its `Problem`."""
        problem, tile, quantizer = self._problem, self._tile, self._problem.quantizer
        smooth, scale = (quantizer.smooth, quantizer.scale) if quantizer else (None, None)
        operands = {
            "X": (problem.x, tile.dim, tile.x_vector),
            "Residual": (problem.residual, tile.dim, tile.x_vector),
            "Sum": (problem.sum, tile.dim, tile.y_vector),
            "Gamma": (problem.gamma, tile.gamma_dim, tile.gamma_vector),
            "Beta": (problem.beta, tile.beta_dim, tile.beta_vector),
            "Y": (problem.y, tile.dim, tile.y_vector),
            "Smooth": (smooth, tile.gamma_dim, tile.gamma_vector),
            "Scale": (scale, ALONG_K, 1),
        }
        parameters: dict[str, Parameter] = {
            "WAVE": self._plan.facts.wave_size,
            "Acc": problem.acc,
            "Norm": f"{problem.norm}<Acc>",
            "Post": problem.post.cpp_type,
            "GIVEN_SCALE": quantizer is not None and quantizer.is_given,
            "GROUP": (quantizer and quantizer.group_size) or 0,
        }
        fields: Fields = {}
        for name, (tensor, dim, size) in operands.items():
            parameters[name], fields[name.lower()] = operand(
                tensor, problem.axes, dim, size if vectorised else 1, name in _BROADCAST
            )
        qmax = quantizer.qmax if quantizer else 0.0
        nearest = np.array(qmax).astype(problem.y.dtype.numpy)
        root = sqrt(problem.epsilon)
        inverse = 1 / root if root else inf
        return parameters, fields | {
            "mean": problem.mean,
            "inv_std": problem.inv_std,
            "rows": self._rows,
            "length": problem.length,
            "inverse_length": 1 / problem.length,
            "epsilon": {"value": float(problem.epsilon), "root": root, "inverse_root": inverse},
            "post": problem.post.fields,
            "group_stride": quantizer.group_stride if quantizer else 0,
            "qmax": qmax,
            "is_qmax_representable": int(float(nearest) == qmax),
        }
