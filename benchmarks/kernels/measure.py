"""Check and time one case, for us and for each peer."""

from collections.abc import Callable, Iterable, Sequence

from benchmarks.kernels import ours, timing
from benchmarks.kernels.cases import Case
from benchmarks.kernels.data import Reference, make_inputs
from benchmarks.kernels.peers import Peer, as_torch
from benchmarks.kernels.results import COPY, OURS, Row
from kernelserve_kernels.engine import Engine


class Arena:
    """`place` is the torch device that holds the data, and on which the peers run."""

    def __init__(
        self,
        engine: Engine,
        place: str,
        peers: Sequence[Peer],
        copy_elements: int,
        statistic: Callable[[Iterable[float]], float],
        note: Callable[[str], None],
    ) -> None:
        self._engine, self._place, self._peers = engine, place, peers
        self._statistic, self._note = statistic, note
        self._bridge = ours.Bridge(engine, place)

        copied = Case(COPY, "swish", "float32", (copy_elements,))
        self._copy_bytes = copied.moved_bytes
        source = make_inputs(copied, place)["x"]
        if self._bridge.is_shared:
            target = source.clone()
            self._copy = timing.timed(lambda: target.copy_(source), place)
        else:
            note("The copy is kernelserve's own, because torch cannot use this device.")
            self._copy = ours.timed(engine, ours.NEGATE, self._bridge.lend({"x": source}))

    def measure(self, case: Case) -> Row:
        inputs = make_inputs(case, self._place)
        reference = Reference(case, inputs)
        lent = self._bridge.lend(inputs)
        run = ours.prepare(self._engine, case, lent)
        _, outputs, runs = run.finish()
        errors = {OURS: reference.error(self._bridge.borrow(outputs))}
        del outputs
        contenders = {
            COPY: self._copy,
            OURS: ours.timed(self._engine, ours.request_for(case), lent),
        }

        for peer in self._peers:
            try:
                work = peer.set_up(case, inputs)
                errors[peer.title] = reference.error(as_torch(work()))
                contenders[peer.title] = timing.timed(work, self._place)
            except NotImplementedError as lack:
                self._note(f"{peer.title} skips some cases: {lack}.")
            except Exception as failure:  # A peer's fault must not cost the rest of the run.
                self._note(f"{peer.title} failed on {case.name}: {str(failure)[:200]!r}")

        times = timing.race(contenders)
        ms = {name: self._statistic(each) for name, each in times.items()}
        scratch = run.graph.peak_bytes - sum(output.nbytes for output in run.graph.outputs.values())
        return Row(
            case=case,
            instance=" ".join(each["instance"] for each in runs.values()),
            copy_gb_per_s=self._copy_bytes / ms.pop(COPY) / 1e6,
            ms=ms,
            errors=errors,
            scratch_share=scratch / case.input_bytes,
        )
