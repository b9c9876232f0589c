"""The geometry of the kernels in `training/gpu/`."""

from typing import ClassVar, NamedTuple

from kernelserve_api.dtypes import DType
from kernelserve_kernels.ir.descriptor import Descriptor, ceil_div
from kernelserve_kernels.ir.plan import Fields, Parameter
from kernelserve_kernels.planners.gpu.geometry import (
    ALONG_K,
    ALONG_M,
    BLOCK,
    MAX_VECTOR,
    VECTOR_BYTES,
    Layout,
    ceil_power_of_two,
    clamp,
    divisor,
    operand,
    vector_size,
)
from kernelserve_kernels.planners.training.passes import Passes
from kernelserve_kernels.planners.training.sweeps import MOST_TERMS, Sweep

_UNIT_REGISTERS, _MOST_THREADS = 65536, 1024  # of a compute unit, as `KS_BOUNDS` reckons
_SECTOR_BYTES = 32

_ROWS_BLOCK = 512  # Large, because each block needs scratch memory for its share of dgamma.
_ELEMENTS = (16, 32, 8)  # that a thread holds of a row, the best first
_WORKING_REGISTERS = {DType.FLOAT32: 32, DType.FLOAT64: 64}
_AHEAD_SPARE = 16  # registers that must be left once the next row is loaded too
_LOOKAHEAD_ROUNDS = 1  # of prefetching, beyond what is loaded

_SWEEP_REGISTERS, _ACROSS_REGISTERS = 64, 128
_LOADED_REGISTERS, _MOST_UNROLL = 32, 8
_ACROSS_VECTOR = 4  # where each lane has float64 sums or a transform of its own
_ACROSS_LANES = 32
_TRANSFORM_FIELDS = 6


class _Rows(NamedTuple):
    team: int
    runs: int
    vector: int
    loaded: int
    """The registers that a thread's share of a row fills."""
    needed: int
    """All that it needs, with no row loaded ahead."""

    @property
    def block(self) -> int:
        return max(self.team, _ROWS_BLOCK)

    @property
    def spare(self) -> int:
        return _UNIT_REGISTERS // self.block - self.needed


class GpuPasses(Passes):
    one_pass_instances: ClassVar = {f"one_pass_{n}": {"elements": n} for n in sorted(_ELEMENTS)}

    def fitting_instances(self) -> list[str]:
        rows = {name: self._rows(name) for name in (f"one_pass_{n}" for n in _ELEMENTS)}
        return [name for name, r in rows.items() if r.team <= _MOST_THREADS and r.spare >= 0]

    def add_rows(self, instance: str) -> None:
        problem, rows, units = self.problem, self._rows(instance), self.plan.facts.compute_units
        loads_ahead = rows.spare >= rows.loaded + _AHEAD_SPARE
        registers = rows.needed + rows.loaded * loads_ahead
        resident = units * _blocks_per_unit(rows.block, registers)
        count, together = problem.size_of(problem.kept), rows.block // rows.team
        groups = ceil_div(count, together)
        # As few blocks as fill the GPU evenly, and fewer if their shares would not fit.
        least = ceil_div(groups, MOST_TERMS)
        blocks = min(ceil_div(least, resident) * resident, groups)
        blocks = max(min(blocks, self.most_rows(False, problem.length, share=1)), least)

        is_dense = all(each.is_contiguous for each in self._full_size())
        rounds_ahead = _LOOKAHEAD_ROUNDS + loads_ahead if is_dense else 0
        parameters, tensors = self._describe(problem.axes, False, rows.vector)
        kernel = self.kernel(
            "gpu/rows.hip",
            BLOCK=rows.block,
            TEAM=rows.team,
            RUNS=rows.runs,
            REGISTERS=_UNIT_REGISTERS // (rows.block * resident // units),
            LOADS_AHEAD=loads_ahead,
            **parameters,
        )
        sizes: Fields = {"slices": self.slices, "rows": count, "blocks": blocks}
        with self.gathering(False, blocks * problem.length) as shares:
            self.plan.launch(
                kernel,
                blocks,
                rows.block,
                first_block=0,
                tensors=tensors,
                **sizes,
                lookahead=rounds_ahead * min(blocks, resident) * together,
                shares=shares.fields,
            )

    def add_sweep(self, sweep: Sweep, per_slice: Descriptor, element: str) -> None:
        is_across, summed, cells = sweep.is_across, sweep.summed, sweep.cells
        vector, unroll, registers = self._loads(sweep, per_slice)
        width, step = (vector, 1) if is_across else (1, vector)
        side_by_side = min(ceil_power_of_two(cells // width), _ACROSS_LANES) if is_across else 1
        team = min(BLOCK // side_by_side, ceil_power_of_two(ceil_div(sweep.length, step * unroll)))
        tiles = ceil_div(cells // width, BLOCK // team)
        spans = ceil_div(sweep.length, team * step * unroll)

        # Enough parts to fill the GPU, if they leave some of the scratch memory for transforms.
        resident = self.plan.facts.compute_units * _blocks_per_unit(BLOCK, registers)
        parts = min(resident // tiles, self.most_rows(sweep.measures, cells, share=0.8))
        parts = clamp(parts, ceil_div(spans * unroll * step, sweep.most_terms), spans)

        parameters, tensors = self._describe(summed, is_across, vector, sweep.measures)
        parameters["PerSlice"], given = operand(
            per_slice, summed, _dim(is_across), vector, broadcasts=True, element=element
        )
        slots, _ = Layout.split(sweep.slots, summed)
        with self.gathering(sweep.measures, parts * cells) as sink:
            kernel = self.kernel(
                "gpu/sweep.hip",
                BLOCK=BLOCK,
                TEAM=team,
                UNROLL=unroll,
                REGISTERS=registers,
                Sink=sink.cpp_type,
                Slots=slots.cpp_type(),
                **parameters,
            )
            self.plan.launch(
                kernel,
                tiles * parts,
                BLOCK,
                first_block=0,
                tensors=tensors,
                per_slice=given,
                cells=cells,
                length=sweep.length,
                tiles=divisor(tiles),
                parts=parts,
                rounds=ceil_div(spans, parts),
                slots=slots.fields,
                sink=sink.fields,
            )

    def merge_geometry(self, rows: int, columns: int) -> tuple[str, int, int, dict[str, int]]:
        team = 256 if rows >= 512 else 32 if rows >= 32 else 1
        own = {"WAVE": self.plan.facts.wave_size, "BLOCK": BLOCK, "TEAM": team}
        return "gpu/merge.hip", ceil_div(columns, BLOCK // team), BLOCK, own

    def _rows(self, instance: str) -> _Rows:
        problem, elements = self.problem, self.one_pass_instances[instance]["elements"]
        vector = self._vector(problem.axes, ALONG_K)
        all_runs = problem.length // vector
        to_fill_a_sector = min(all_runs, _SECTOR_BYTES // (vector * problem.x.dtype.itemsize))
        team = ceil_power_of_two(max(ceil_div(problem.length, elements), to_fill_a_sector))
        runs = ceil_div(all_runs, team)
        loaded = runs * self._loaded_registers(vector)
        sums = runs * vector * len(self.gradients) * problem.acc.itemsize // 4
        return _Rows(team, runs, vector, loaded, loaded + sums + _WORKING_REGISTERS[problem.acc])

    def _loads(self, sweep: Sweep, per_slice: Descriptor) -> tuple[int, int, int]:
        """A thread's vector size, how many vectors it loads at once, and its registers."""
        dim = _dim(sweep.is_across)
        vector = self._vector(sweep.summed, dim)
        along = Layout.split(per_slice, sweep.summed)[dim]
        is_one_slice = along.step == 0 and (along.size == 1 or along.run % vector == 0)
        has_light_lanes = is_one_slice and not (sweep.is_across and sweep.measures)
        if not has_light_lanes:
            vector = min(vector, _ACROSS_VECTOR)

        loaded = self._loaded_registers(vector)
        if (gamma := self.problem.gamma) and sweep.varies(gamma):
            loaded += ceil_div(vector * gamma.dtype.itemsize, 4)
        if sweep.varies(per_slice):
            transforms = 1 if is_one_slice else vector
            loaded += transforms * _TRANSFORM_FIELDS * self.problem.acc.itemsize // 4
        room = _LOADED_REGISTERS * (2 if sweep.is_across and has_light_lanes else 1)
        unroll = 1 << clamp(room // loaded, 1, _MOST_UNROLL).bit_length() - 1
        return vector, unroll, _ACROSS_REGISTERS if sweep.is_across else _SWEEP_REGISTERS

    def _full_size(self) -> list[Descriptor]:
        """The inputs that have an element for each of x. A forward pass's addend is beta."""
        problem = self.problem
        return [each for each in (problem.x, problem.dy, problem.dy and problem.addend) if each]

    def _vector(self, summed: tuple[int, ...], dim: int) -> int:
        tensors = (*self._full_size(), self.problem.result)
        limit = min(VECTOR_BYTES // self.problem.x.dtype.itemsize, MAX_VECTOR)
        return min(vector_size(each, summed, dim, limit, broadcasts=True) for each in tensors)

    def _loaded_registers(self, vector: int) -> int:
        return sum(ceil_div(vector * each.dtype.itemsize, 4) for each in self._full_size())

    def _describe(
        self, summed: tuple[int, ...], is_across: bool, vector: int, measures: bool = False
    ) -> tuple[dict[str, Parameter], Fields]:
        """The parameters of `runs.h`, and the fields of its `Tensors`."""
        tensors, post = self.tensors_for(measures)
        parameters: dict[str, Parameter] = {
            "WAVE": self.plan.facts.wave_size,
            "VECTOR": vector,
            "ACROSS": is_across,
            "Post": post.cpp_type,
        }
        fields: Fields = {}
        for name, tensor in tensors.items():
            parameters[name], fields[name.lower()] = operand(
                tensor, summed, _dim(is_across), vector, broadcasts=True
            )
        return parameters, fields | {"post": post.fields}


def _dim(is_across: bool) -> int:
    return ALONG_M if is_across else ALONG_K


def _blocks_per_unit(threads: int, registers: int) -> int:
    return clamp(_UNIT_REGISTERS // (threads * registers), 1, _MOST_THREADS // threads)
