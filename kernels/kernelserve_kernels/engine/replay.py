"""Many short launches run as one, which spares each of them its share of Python's time.

Launches hold addresses, so a recording serves only a run whose memory lies where it lay before.
Most of a run's memory is therefore one block, and the pool gives the same block again and again.
"""

import threading
from collections.abc import Callable, Collection, Hashable, Sequence
from itertools import chain

import numpy as np
from cachetools import LRUCache

from kernelserve_api.operands import Array
from kernelserve_kernels.devices.base import Device, Dispatch, Span
from kernelserve_kernels.engine.graph import Graph, Slot
from kernelserve_kernels.engine.run import DeviceTensor, GraphRun, Outcome, RunFields, is_long
from kernelserve_kernels.ir.descriptor import ceil_div
from kernelserve_kernels.jit.cache import KernelCache, slowest

_LEAST_LAUNCHES = 4
_INPUT_BYTES_PER_LAUNCH = 256 << 10  # Beyond this, copying them takes longer than launching.
_RECORDINGS = 8
LAUNCH_BYTES = _RECORDINGS * (2 << 10)
"""The most that a replay holds for each launch. It is a guess, since most is the driver's."""
_ALIGNMENT = 256


def repays(graph: Graph, device: Device) -> bool:
    uploads = (
        size for size, x in zip(graph.sizes, graph.inputs, strict=False) if not x.is_resident
    )
    is_light = sum(uploads) <= graph.launches * _INPUT_BYTES_PER_LAUNCH
    is_one_turn = len(graph.sections) == 1 and not is_long(graph, device)
    return is_light and is_one_turn and graph.launches >= _LEAST_LAUNCHES


class Replay:
    """Where a graph's slots lie in the block, and the recordings of its latest runs."""

    def __init__(self, device: Device, graph: Graph, kept: Collection[str]) -> None:
        self._device, self.graph, self.kept = device, graph, kept
        self.kept_slots = [graph.outputs[name].slot for name in kept]
        self.offsets: dict[Slot, int] = {}
        self.block_bytes = 0
        for slot, donor in graph.sections[0].begins.items():
            if slot in self.kept_slots:
                continue
            self.offsets[slot] = self.block_bytes if donor is None else self.offsets[donor]
            if donor is None:
                self.block_bytes += ceil_div(graph.sizes[slot], _ALIGNMENT) * _ALIGNMENT
        self._lock = threading.Lock()
        self._recent: LRUCache[Hashable, tuple[Sequence[Dispatch], bool]] = LRUCache(_RECORDINGS)

    def step(self, addresses: Hashable, bind: Callable[[], list[Dispatch]]) -> Sequence[Dispatch]:
        """Recording takes longer than running, so it waits until the addresses come round again."""
        with self._lock:
            step, is_recorded = self._recent.get(addresses, (None, False))
        if step is None or not is_recorded:
            entry = (bind(), False) if step is None else (self._device.record(step), True)
            with self._lock:
                self._recent[addresses] = entry
            return entry[0]
        return step


class ReplayRun(GraphRun):
    """Its steps are timed together, as a step that has no name."""

    def __init__(
        self,
        device: Device,
        cache: KernelCache,
        replay: Replay,
        tensors: Sequence[Array | DeviceTensor],
    ) -> None:
        super().__init__(device, cache, replay.graph, tensors, replay.kept)
        self._replay = replay

    def advance(self) -> Outcome:
        replay, device, memory, sizes = self._replay, self._device, self._memory, self.graph.sizes
        block = device.allocate(replay.block_bytes)
        memory |= {slot: device.allocate(sizes[slot]) for slot in replay.kept_slots}
        addresses = block.address, *((slot, each.address) for slot, each in memory.items())

        def place(slots: Collection[Slot]) -> None:
            for slot in slots:
                memory.setdefault(
                    slot, Span(block.address + replay.offsets[slot], sizes[slot], block)
                )

        def bind() -> list[Dispatch]:
            place(replay.offsets)
            return list(chain.from_iterable(self._bind(self.graph.sections[0])))

        arrays = {slot: x for slot, x in self._arrays.items() if slot in replay.offsets}
        place([*arrays, *(output.slot for output in self.fetched.values())])
        uploads = [(memory[slot], x.reshape(-1).view(np.uint8)) for slot, x in arrays.items()]
        done = device.submit(self._with_downloads(uploads, [replay.step(addresses, bind)])).wait()
        tier = slowest(self._tiers.values())
        self._runs[""] = RunFields(
            device=device.facts.name, instance="", cache=tier, kernel_ms=done.step_ms[0]
        )
        return self._outcome(done)
