"""One run of a caller's program, with no checks."""

from kernelserve_api.errors import InvalidRequest
from kernelserve_api.requests.programs import LaunchRequest
from kernelserve_kernels.engine.builder import Checkpoint, Resolve
from kernelserve_kernels.engine.run import DeviceTensor, GraphRun
from kernelserve_kernels.jit.custom.builds import Build
from kernelserve_kernels.judge.arena import POISONS, offsets
from kernelserve_kernels.judge.session import Facilities, Session, passed
from kernelserve_kernels.judge.tensors import Tensors
from kernelserve_kernels.profiler.bench import Bench, Steps
from kernelserve_kernels.sandbox.orders import Run

_PRINTED_IN_AN_ERROR = 2000


class Launching:
    """Making one validates the request, and uses neither a compiler nor the device."""

    def __init__(
        self,
        facilities: Facilities,
        request: LaunchRequest,
        resolve: Resolve,
        checkpoint: Checkpoint,
    ) -> None:
        self._facilities, self._request = facilities, request
        self.tensors = tensors = Tensors(facilities.engine, request, resolve, checkpoint)
        self.bench = Bench(facilities.engine)
        _, self.arena_bytes = offsets(passed(tensors, request.launches))
        self.peak_bytes = tensors.peak_bytes + self.arena_bytes
        self._outputs: dict[str, DeviceTensor] = {}
        self.kernel_ms, self.printed = 0.0, ""

    def steps(self, build: Build) -> Steps[None]:
        request, tensors = self._request, self.tensors
        yield "wait"
        with Session(
            self._facilities, tensors, request.launches, request.defines, build, request.timeout_s
        ) as session:
            yield from tensors.upload(self.bench)
            yield from tensors.draw(self.bench, trial=0)
            try:
                self.kernel_ms = yield from session.run(self.bench, POISONS[0], Run())
            except InvalidRequest as error:
                last = session.printed[-_PRINTED_IN_AN_ERROR:].strip()
                message = f"{error}\nPrinted:\n{last}" if last else error.message
                raise InvalidRequest(message, code=error.code, field="launches") from None
            self._outputs, self.printed = session.arena.tensors, session.printed
            yield from session.close()

    def copying(self, checkpoint: Checkpoint) -> GraphRun:
        """A run that takes the outputs out of the arena. It names them by their positions."""
        names = {name: str(at) for at, name in enumerate(self._request.outputs)}
        operands = {at: self._outputs[name].operand() for name, at in names.items()}
        kept = [names[name] for name in self._request.kept]
        return self._facilities.engine.prepare_copies(operands, kept)
