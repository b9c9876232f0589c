"""Launches for a normalization: whole rows, rows shared by blocks, or two passes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from math import inf, sqrt

import numpy as np

from kernelserve_api.dtypes import DType
from kernelserve_kernels.ir.descriptor import Descriptor, ceil_div
from kernelserve_kernels.ir.facts import Facts
from kernelserve_kernels.ir.normalizations import Norm, Normalization
from kernelserve_kernels.ir.plan import Argument, Fields, Kernel, Parameter, Plan
from kernelserve_kernels.planners.gpu import column_tiles, row_tiles, tiles
from kernelserve_kernels.planners.gpu.geometry import (
    ALONG_K,
    ALONG_M,
    BLOCK,
    Layout,
    divisor,
    lookahead,
    operand,
)
from kernelserve_kernels.planners.gpu.tiles import MAX_COOPERATING_BLOCKS, Tile
from kernelserve_kernels.planners.quantization import solve_in_stages
from kernelserve_kernels.planners.registry import Pinned, Planner, register

_EARLY_REGISTERS = 64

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
        tile = next(_candidates(problem, plan.facts)) if instance is None else Tile.pinned(instance)
        if not tile.can_quantize(problem):
            return solve_in_stages(plan, problem, instance)
        members = column_tiles.by_members(problem) if tile.dim == ALONG_M else problem
        if members.length < problem.length:
            _Launches(plan, members, tile).take_two_passes(problem)
        else:
            _Launches(plan, problem, tile).add()
        return tile.name

    def instances(self) -> dict[str, dict[str, int]]:
        return {tile.name: tile.parameters for tile in tiles.listed_tiles()}

    def candidates(self, problem: Normalization, facts: Facts) -> list[str]:
        return list(dict.fromkeys(tile.name for tile in _candidates(problem, facts)))


def _candidates(problem: Normalization, facts: Facts) -> Iterator[Tile]:
    is_across = column_tiles.column_count(column_tiles.by_members(problem))
    return column_tiles.candidates(problem) if is_across else row_tiles.candidates(problem, facts)


@dataclass(frozen=True)
class _Launches:
    plan: Plan
    problem: Normalization
    tile: Tile

    @property
    def _rows(self) -> int:
        return self.problem.x.size // self.problem.length

    @property
    def _row_tiles(self) -> int:
        return ceil_div(self._rows, self._used_rows)

    @property
    def _used_rows(self) -> int:
        return column_tiles.used_rows(self.problem, self.tile)

    @property
    def _parts(self) -> int:
        return ceil_div(self.problem.length, self.tile.length)

    @property
    def _band(self) -> int:
        """The tiles that lie side by side in memory, or all if they are tiles of rows."""
        side_by_side = column_tiles.column_count(self.problem)
        is_banded = side_by_side and self._parts > 1 and self.tile.dim == ALONG_M
        return ceil_div(side_by_side, self.tile.rows) if is_banded else self._row_tiles

    @property
    def _blocks(self) -> int:
        return ceil_div(self._row_tiles, self._band) * self._band * self._parts

    def add(self) -> None:
        tile = self.tile
        # Blocks that wait for each other must fit on the device together.
        most_parts = min(MAX_COOPERATING_BLOCKS, tile.block, 2 * self.plan.facts.compute_units)
        if self._parts == 1:
            self._launch_tiles("whole", {})
        elif self.problem.norm is Norm.NONE:
            self._launch_pass(True, {"summaries": None, "transforms": None}, members=1)
        elif tile.rows == 1 and self._parts <= most_parts and not tile.split:
            self._cooperate()
        else:
            self.take_two_passes(self.problem)

    def _cooperate(self) -> None:
        slots = self._allocate_summaries()
        count = slots.nbytes // DType.INT32.itemsize
        clear = Kernel.of("gpu/norm/clear.hip", BLOCK=BLOCK)
        self.plan.launch(clear, ceil_div(count, BLOCK), BLOCK, words=slots, count=count)
        limit = {"MAX_PARTS": MAX_COOPERATING_BLOCKS}
        self._launch_tiles("cooperative", limit, parts=divisor(self._parts), slots=slots)

    def take_two_passes(self, whole: Normalization) -> None:
        """The tiles' rows are those of `whole`, or their members."""
        members = whole.length // self.problem.length
        rows, items = self._rows // members, members * self._parts
        transforms = self.plan.allocate(
            "transforms", whole.acc, (rows, _STATE_SIZES[whole.norm][1])
        )
        summaries = self._borrow_summaries() or self._allocate_summaries()
        scratch: Fields = {"summaries": summaries, "transforms": transforms}
        self._launch_pass(False, scratch, members)

        team = next((team for team in (8, 32, BLOCK) if items <= 4 * team), 1024)
        block = max(team, BLOCK)
        parameters, fields = replace(self, problem=whole)._describe(vectorised=False)
        self.plan.launch(
            Kernel.of("gpu/norm/merge.hip", BLOCK=block, TEAM=team, **parameters),
            ceil_div(rows, block // team),
            block,
            problem=fields,
            members=members,
            member_length=self.problem.length,
            parts=divisor(self._parts),
            part_length=self.tile.length,
            **scratch,
        )
        writer = column_tiles.for_writing(self.problem, self.tile)
        replace(self, tile=writer)._launch_pass(True, scratch, members)

    def _launch_pass(self, is_second: bool, scratch: Fields, members: int) -> None:
        grid: Fields = {"blocks": self._blocks}
        grid |= {"band": divisor(self._band), "parts": divisor(self._parts)}
        own = {"SECOND_PASS": is_second}
        self._launch_tiles("parts", own, **grid, **scratch, members=divisor(members))

    def _lookahead(self) -> int:
        """How many blocks ahead a block prefetches, or 0 if a tile is not in one piece."""
        x, tile = self.problem.x, self.tile
        _, columns = Layout.split(x, self.problem.axes)
        is_dense = self._parts == 1 and x.is_contiguous and len(columns.axes) == 1
        is_in_one_piece = (columns.is_in_one_piece and tile.rows == 1) or (
            is_dense and columns.step > 0 and self._used_rows % columns.step == 0
        )
        tile_bytes = self._used_rows * min(columns.size, tile.length) * x.dtype.itemsize
        return lookahead(tile_bytes, self.plan.facts) if is_in_one_piece else 0

    def _early_registers(self) -> int:
        """Larger blocks have none to spare, and neither has quantization."""
        has_room = self.tile.block <= BLOCK and self.problem.quantizer is None
        return _EARLY_REGISTERS if has_room and self.tile.dim == ALONG_K else 0

    def _sure_columns(self) -> int:
        """How many of a thread's columns need no bounds test. This matters without vectors."""
        tile = self.tile
        if tile.dim == ALONG_M:
            return 0  # With no tests, NVRTC keeps the elements unpacked between passes, and spills.
        is_half_full = self._parts == 1 and 2 * self.problem.length >= tile.length
        return tile.k_slice // 2 if is_half_full and tile.run(ALONG_K) == 1 else 0

    @property
    def _summaries_shape(self) -> tuple[int, ...]:
        return self._rows, self._parts, _STATE_SIZES[self.problem.norm][0]

    def _allocate_summaries(self) -> Descriptor:
        return self.plan.allocate("summaries", self.problem.acc, self._summaries_shape)

    def _borrow_summaries(self) -> Descriptor | None:
        """They can lie in y, since they have been merged before the second pass writes that."""
        y = self.problem.y
        loan = Descriptor.contiguous(y.buffer, self.problem.acc, self._summaries_shape)
        fills_its_buffer = y.nbytes == self.plan.buffers.get(y.buffer)
        return loan if fills_its_buffer and loan.nbytes <= y.nbytes else None

    def _launch_tiles(self, name: str, own: Mapping[str, Parameter], **fields: Argument) -> None:
        """Launch a block for each tile, with the kernel's `own` parameters and `fields` last."""
        tile = self.tile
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
            LANE_DIM=tile.lane_dim,
            TILE_ROWS=self._used_rows,
            SURE_COLUMNS=self._sure_columns(),
            EARLY_REGISTERS=self._early_registers() if name == "whole" else 0,
            **parameters,
            **own,
        )
        common: Fields = {"first_block": 0, "problem": problem, "lookahead": self._lookahead()}
        self.plan.launch(kernel, self._blocks, tile.block, **common, **fields)

    def _describe(self, *, vectorised: bool) -> tuple[dict[str, Parameter], Fields]:
        """The parameters of `problem.h`, and the fields of its `Problem`."""
        problem, tile, quantizer = self.problem, self.tile, self.problem.quantizer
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
            "WAVE": self.plan.facts.wave_size,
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
