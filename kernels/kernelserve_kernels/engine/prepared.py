"""Prepared batches: a graph that is kept with its constants, and run on one input after another."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache, partial

from kernelserve_api.errors import InvalidRequest, brief
from kernelserve_api.operands import Array, Operand, Resident
from kernelserve_api.requests.base import check_names
from kernelserve_api.requests.prepared import PrepareRequest
from kernelserve_kernels.devices.base import Device
from kernelserve_kernels.engine.builder import GraphBuilder, Resolve
from kernelserve_kernels.engine.graph import Graph, Slot
from kernelserve_kernels.engine.replay import LAUNCH_BYTES, Replay, ReplayRun, repays
from kernelserve_kernels.engine.run import DeviceTensor, GraphRun
from kernelserve_kernels.jit.cache import KernelCache

_VARIANTS = 2  # of which inputs are arrays, and which are resident


class PreparedBatch:
    """Safe to share between threads, once its constants are on the device.

    It holds no resident tensor. It finds them again for each call, as any other request does.
    """

    def __init__(
        self,
        device: Device,
        cache: KernelCache,
        graph: Graph,
        builder: GraphBuilder,
        request: PrepareRequest,
    ) -> None:
        """The builder's first inputs stand for the placeholders."""
        self.graph, self._names = graph, list(request.placeholders)
        self._residents = {
            slot: source.id
            for source, slot in builder.slots.items()
            if isinstance(source, Resident)
        }
        self.arrays = {
            slot: tensor
            for slot, tensor in enumerate(builder.tensors)
            if slot >= len(self._names) and not isinstance(tensor, DeviceTensor)
        }
        """Its constants, until it is given copies to `keep`."""
        self._constants: dict[Slot, Array | DeviceTensor] = {}
        self.nbytes = graph.nbytes + sum(each.nbytes for each in self.arrays.values())
        self.nbytes += _VARIANTS * graph.launches * LAUNCH_BYTES
        self._starter = lru_cache(_VARIANTS)(partial(_starter, device, cache, graph, request.kept))

    def keep(self, copies: Mapping[Slot, DeviceTensor]) -> None:
        self.arrays, self._constants = {}, {**copies}

    def bind(self, inputs: Mapping[str, Operand], resolve: Resolve) -> GraphRun:
        """Each input is an array or a resident tensor, with no view."""
        check_names(inputs, dict.fromkeys(self._names), "inputs")
        given = GraphBuilder(resolve)
        tensors = self._constants | {slot: resolve(id) for slot, id in self._residents.items()}
        for slot, name in enumerate(self._names):
            field = f"inputs[{brief(name)}]"
            if name not in inputs:
                raise InvalidRequest(f"{field} is required", field="inputs")
            at = given.slot_of(inputs[name], field)
            wanted, found = self.graph.inputs[slot][:2], given.inputs[at][:2]
            if found != wanted:
                raise InvalidRequest(
                    f"{field} is {found[0]} {list(found[1])}, "
                    f"but the batch was prepared for {wanted[0]} {list(wanted[1])}",
                    field="inputs",
                )
            tensors[slot] = given.tensors[at]
        arrays = (at for at in range(len(self._names)) if not isinstance(tensors[at], DeviceTensor))
        return self._starter(frozenset(arrays))([tensors[slot] for slot in range(len(tensors))])


def _starter(
    device: Device, cache: KernelCache, graph: Graph, kept: Collection[str], arrays: frozenset[Slot]
) -> Callable[[Sequence[Array | DeviceTensor]], GraphRun]:
    graph = graph.with_arrays(arrays)
    if repays(graph, device):
        return partial(ReplayRun, device, cache, Replay(device, graph, kept))
    return partial(GraphRun, device, cache, graph, kept=kept)
