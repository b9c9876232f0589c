"""The geometry of the kernels in `training/gpu/`."""

from dataclasses import replace
from typing import ClassVar, NamedTuple

from kernelserve_api.dtypes import DType
from kernelserve_kernels.ir.descriptor import Descriptor, ceil_div
from kernelserve_kernels.ir.plan import MAX_GRID_THREADS, Fields, Parameter
from kernelserve_kernels.planners.gpu.geometry import (
    ALONG_K,
    ALONG_M,
    BLOCK,
    SECTOR_BYTES,
    Layout,
    ceil_power_of_two,
    clamp,
    divisor,
    full_vector,
    lookahead,
    operand,
    vector_size,
)
from kernelserve_kernels.planners.training.passes import Passes
from kernelserve_kernels.planners.training.sweeps import MOST_TERMS, Sweep

_UNIT_REGISTERS, _MOST_THREADS = 65536, 1024  # of a compute unit, as `KS_BOUNDS` reckons
_MOST_NEEDED = 128  # registers, beyond which a thread's many runs spill on AMD
_LOAN_MULTIPLE = 8  # rows, so that a loan is aligned for any accumulator
_SMALL_BLOCK = 128
_CACHE_SHARE = 0.9  # that the slices at work may fill
_ENOUGH_IN_FLIGHT = 36 << 10  # bytes that a unit is loading, beyond which prefetching does harm
_ELEMENTS = (24, 32, 16, 8)  # the most that a thread holds of a row, the best first
_WORKING_REGISTERS = {DType.FLOAT32: 32, DType.FLOAT64: 64}
_TRANSFORM_FIELDS = 6


class _SweepChoice(NamedTuple):
    registers: int
    loaded: int
    """The registers that one round's loads may fill."""
    unroll: int
    vector: int
    """The longest, where each lane has float64 sums or a transform of its own."""
    side_by_side: int
    """Threads whose cells are neighbours."""
    waves: int

    def unroll_for(self, registers: int) -> int:
        """How many vectors a thread loads at once, if each fills so many registers."""
        return 1 << clamp(self.loaded // registers, 1, self.unroll).bit_length() - 1


# By whether a sweep is across, and whether it measures:
_SWEEP_CHOICES = {
    (False, True): _SweepChoice(64, loaded=32, unroll=8, vector=4, side_by_side=1, waves=1),
    (False, False): _SweepChoice(64, loaded=32, unroll=8, vector=4, side_by_side=1, waves=16),
    (True, True): _SweepChoice(128, loaded=32, unroll=8, vector=8, side_by_side=16, waves=1),
    (True, False): _SweepChoice(128, loaded=32, unroll=8, vector=8, side_by_side=16, waves=1),
}


class _Rows(NamedTuple):
    team: int
    runs: int
    vector: int
    loaded: int
    """The registers that a thread's share of a row fills."""
    needed: int
    """All that it needs, with no row loaded ahead."""

    @property
    def fits(self) -> bool:
        return self.needed <= _MOST_NEEDED and _fits(self.team, self.needed)


class GpuPasses(Passes):
    one_pass_instances: ClassVar = {f"one_pass_{n}": {"elements": n} for n in sorted(_ELEMENTS)}

    def fitting_instances(self) -> list[str]:
        rows = {name: self._rows(name) for name in (f"one_pass_{n}" for n in _ELEMENTS)}
        # Loading vectors ahead is worth a larger team, unless a thread has next to nothing to do.
        quick = [
            name
            for name, each in rows.items()
            if name != "one_pass_8" and each.vector > 1 and self._loads_ahead(each, each.team)
        ]
        return quick + [name for name, each in rows.items() if each.fits and name not in quick]

    def add_rows(self, instance: str) -> None:
        """Each block has a share of dgamma, so scratch memory limits their number.

        If that would leave units idle, the last rows wait, and lend their part of dx meanwhile.
        """
        problem, rows = self.problem, self._rows(instance)
        count, dx = problem.size_of(problem.kept), problem.result
        most = self.most_rows(False, problem.length, share=1)
        wanted = max(self.plan.facts.compute_units, ceil_div(count, MOST_TERMS))
        lent = ceil_div(wanted * len(self.gradients) * problem.acc.itemsize, dx.dtype.itemsize)
        cut = (count - lent) // _LOAN_MULTIPLE * _LOAN_MULTIPLE
        if most >= wanted or cut < wanted:
            self._add_rows(rows, range(count), most)
            return
        start = (dx.offset + cut * problem.length) * dx.dtype.itemsize // problem.acc.itemsize
        loan = replace(Descriptor.contiguous(dx.buffer, problem.acc, ()), offset=start)
        self._add_rows(rows, range(cut), wanted, loan)
        replace(self, accumulates=True)._add_rows(rows, range(cut, count), most)

    def _add_rows(
        self, rows: _Rows, span: range, most: int, loan: Descriptor | None = None
    ) -> None:
        problem, facts = self.problem, self.plan.facts
        block = max(rows.team, BLOCK if self.gradients else _SMALL_BLOCK)
        units = facts.compute_units
        while most < units * self._blocks_of_rows(rows, block) and _fits(2 * block, rows.needed):
            block *= 2
        loads_ahead, per_unit = self._loads_ahead(rows, block), self._blocks_of_rows(rows, block)

        together, resident = block // rows.team, units * per_unit
        groups = ceil_div(len(span), together)
        blocks = min(groups, MAX_GRID_THREADS // block)
        round_bytes = together * self._slice_bytes()
        is_busy = block == _SMALL_BLOCK and rows.vector > 1  # with many blocks, each loading much
        blocks_ahead = 0 if is_busy else lookahead(round_bytes, facts)
        if self.gradients:
            # Blocks stay for many rounds, to have few shares, and prefetch for their own next load.
            least = ceil_div(groups, MOST_TERMS)
            blocks = max(min(ceil_div(least, resident) * resident, groups, most), least)
            blocks_ahead = blocks * self._rounds_ahead(rows, loads_ahead, per_unit * round_bytes)
        is_dense = all(each.is_contiguous for each in self._full_size())
        parameters, tensors = self._describe(problem.axes, False, rows.vector)
        kernel = self.kernel(
            "gpu/rows.hip",
            BLOCK=block,
            TEAM=rows.team,
            RUNS=rows.runs,
            REGISTERS=_UNIT_REGISTERS // (block * per_unit),
            LOADS_AHEAD=loads_ahead,
            **parameters,
        )
        with self.gathering(False, blocks * problem.length, loan) as shares:
            self.plan.launch(
                kernel,
                blocks,
                block,
                first_block=0,
                tensors=tensors,
                slices=self.slices,
                first_row=span.start,
                end_row=span.stop,
                blocks=blocks,
                lookahead=blocks_ahead * together * is_dense,
                shares=shares.fields,
            )

    def _loads_ahead(self, rows: _Rows, block: int) -> bool:
        """Whether blocks stay for many rounds, and have the registers for the next one's row."""
        registers = rows.needed + rows.loaded
        return bool(self.gradients) and registers <= _MOST_NEEDED and _fits(block, registers)

    def _blocks_of_rows(self, rows: _Rows, block: int) -> int:
        """That a unit holds."""
        return _blocks_per_unit(block, rows.needed + rows.loaded * self._loads_ahead(rows, block))

    def _rounds_ahead(self, rows: _Rows, loads_ahead: bool, bytes_in_flight: int) -> int:
        """For which of its later rounds a block prefetches, or 0 for none."""
        if not loads_ahead:
            return 1
        # Layernorm's waves wait long for each other's sums, and load nothing meanwhile.
        pauses = len(self.gradients) == 2 and rows.team > self.plan.facts.wave_size
        if pauses and rows.team > BLOCK:
            return 0  # The block is alone on its unit, and its arithmetic sets the pace.
        return 0 if bytes_in_flight >= _ENOUGH_IN_FLIGHT * (2 if pauses else 1) else 2

    def add_sweeps(self) -> None:
        problem = self.problem
        sweep = Sweep.of(problem, measures=False)
        if block := self._block_for_a_slice(sweep):
            self._add_slices(sweep, block)
        else:
            super().add_sweeps()

    def _block_for_a_slice(self, sweep: Sweep) -> int:
        """Its size, if a block can take both passes while its slice stays in the cache. Else 0."""
        problem, facts = self.problem, self.plan.facts
        is_one_of_many = problem.size_of(problem.kept) >= facts.compute_units
        if problem.is_frozen or not (problem.x.size and is_one_of_many and sweep.goes_by_slices):
            return 0
        room = facts.cache_bytes * _CACHE_SHARE / (facts.compute_units * self._slice_bytes())
        # Larger blocks leave a unit fewer slices at once. One that mostly fits still gains.
        block = _MOST_THREADS // (4 if room >= 4 else 2 if room >= 2 else 1)
        return block if room >= 2 / 3 and 8 * block <= problem.length <= MOST_TERMS * block else 0

    def _add_slices(self, sweep: Sweep, block: int) -> None:
        problem, summed = self.problem, sweep.summed
        vector, members = self._vector(summed, ALONG_K), problem.length // sweep.length
        unroll = _SWEEP_CHOICES[False, False].unroll_for(self._loaded_registers(vector))
        team = ceil_power_of_two(ceil_div(sweep.length, vector * unroll))
        team = min(team, self.plan.facts.wave_size if self.gradients else block)
        parts = ceil_div(sweep.length, team * vector * unroll)
        parameters, tensors = self._describe(summed, False, vector)
        slots, _ = Layout.split(sweep.slots, summed)
        measurements = self.outputs(measures=True)
        kernel = self.kernel(
            "gpu/slices.hip",
            BLOCK=block,
            TEAM=team,
            UNROLL=unroll,
            PREFETCHES=vector == members == 1 and self._is_in_one_piece(summed),
            Measurements=measurements.cpp_type,
            Slots=slots.cpp_type(),
            **parameters,
        )
        with self.gathering(False, parts * sweep.cells) as shares:
            self.plan.launch(
                kernel,
                sweep.cells // members,
                block,
                first_block=0,
                tensors=tensors,
                cells=sweep.cells,
                length=sweep.length,
                members=members,
                parts=divisor(parts),
                measurements=measurements.fields,
                slots=slots.fields,
                shares=shares.fields,
            )

    def add_sweep(self, sweep: Sweep, per_slice: Descriptor, element: str) -> None:
        is_across, summed, cells = sweep.is_across, sweep.summed, sweep.cells
        choice = _SWEEP_CHOICES[is_across, sweep.measures]
        vector, unroll = self._loads(sweep, per_slice, choice)
        width, step = (vector, 1) if is_across else (1, vector)
        side_by_side = min(ceil_power_of_two(cells // width), choice.side_by_side)
        team = min(BLOCK // side_by_side, ceil_power_of_two(ceil_div(sweep.length, step * unroll)))
        tiles = ceil_div(cells // width, BLOCK // team)
        spans = ceil_div(sweep.length, team * step * unroll)

        # Enough parts to fill the GPU, if they leave some of the scratch memory for transforms.
        resident = self.plan.facts.compute_units * _blocks_per_unit(BLOCK, choice.registers)
        most = self.most_rows(sweep.measures, cells, share=0.8)
        parts = min(choice.waves * resident // tiles, most)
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
                REGISTERS=choice.registers,
                PREFETCHES=sweep.measures and vector == 1 and self._is_in_one_piece(summed),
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
        team = 256 if rows >= 512 else 32 if rows >= 32 else 8 if rows >= 8 else 1
        own = {"WAVE": self.plan.facts.wave_size, "BLOCK": BLOCK, "TEAM": team}
        return "gpu/merge.hip", ceil_div(columns, BLOCK // team), BLOCK, own

    def _rows(self, instance: str) -> _Rows:
        problem, elements = self.problem, self.one_pass_instances[instance]["elements"]
        vector = self._vector(problem.axes, ALONG_K)
        all_runs = problem.length // vector
        to_fill_a_sector = min(all_runs, SECTOR_BYTES // (vector * problem.x.dtype.itemsize))
        team = ceil_power_of_two(max(ceil_div(problem.length, elements), to_fill_a_sector))
        runs = ceil_div(all_runs, team)
        loaded = runs * self._loaded_registers(vector)
        sums = runs * vector * len(self.gradients) * problem.acc.itemsize // 4
        return _Rows(team, runs, vector, loaded, loaded + sums + _WORKING_REGISTERS[problem.acc])

    def _loads(self, sweep: Sweep, per_slice: Descriptor, choice: _SweepChoice) -> tuple[int, int]:
        """A thread's vector size, and how many vectors it loads at once."""
        dim = _dim(sweep.is_across)
        vector = self._vector(sweep.summed, dim)
        along = Layout.split(per_slice, sweep.summed)[dim]
        is_one_slice = along.step == 0 and (along.size == 1 or along.run % vector == 0)
        if not is_one_slice or (sweep.is_across and sweep.measures):
            vector = min(vector, choice.vector)

        loaded = self._loaded_registers(vector)
        if (gamma := self.problem.gamma) and sweep.varies(gamma):
            loaded += ceil_div(vector * gamma.dtype.itemsize, 4)
        if sweep.varies(per_slice):
            transforms = 1 if is_one_slice else vector
            loaded += transforms * _TRANSFORM_FIELDS * self.problem.acc.itemsize // 4
        return vector, choice.unroll_for(loaded)

    def _full_size(self) -> list[Descriptor]:
        """The inputs that have an element for each of x. A forward pass's addend is beta."""
        problem = self.problem
        return [each for each in (problem.x, problem.dy, problem.dy and problem.addend) if each]

    def _slice_bytes(self) -> int:
        return sum(self.problem.length * x.dtype.itemsize for x in self._full_size())

    def _is_in_one_piece(self, summed: tuple[int, ...]) -> bool:
        """Whether each cell is."""
        return all(Layout.split(x, summed)[ALONG_K].is_in_one_piece for x in self._full_size())

    def _vector(self, summed: tuple[int, ...], dim: int) -> int:
        tensors = (*self._full_size(), self.problem.result)
        limit = full_vector(self.problem.x)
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


def _fits(threads: int, registers: int) -> bool:
    return threads <= min(_MOST_THREADS, _UNIT_REGISTERS // registers)


def _blocks_per_unit(threads: int, registers: int) -> int:
    return clamp(_UNIT_REGISTERS // (threads * registers), 1, _MOST_THREADS // threads)
