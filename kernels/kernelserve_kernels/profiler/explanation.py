"""The built-in kernels that a problem would run, on this device or on any other target."""

from collections.abc import Iterator, Sequence

from kernelserve_api.replies import ExplainedKernel, Explanation
from kernelserve_api.requests.profile import ExplainRequest
from kernelserve_kernels.devices.hip import wave_size_of
from kernelserve_kernels.engine import Engine
from kernelserve_kernels.ir.arithmetic import Arithmetic
from kernelserve_kernels.ir.descriptor import Descriptor
from kernelserve_kernels.ir.facts import Facts
from kernelserve_kernels.ir.plan import Launch, Word
from kernelserve_kernels.ir.views import View
from kernelserve_kernels.jit.compilers.host import HostCompiler
from kernelserve_kernels.jit.custom.builds import Build, Builds, Ticket
from kernelserve_kernels.jit.custom.targets import compiler_for
from kernelserve_kernels.jit.source import render
from kernelserve_kernels.operations import plan_views
from kernelserve_kernels.operations.workspace import Workspace
from kernelserve_kernels.profiler.workload import inputs_of


def _large_gpu(arch: str) -> Facts:
    """An MI300X, a Radeon 7900 XTX or an H100."""
    if arch.startswith("sm_"):
        return Facts("cuda", "any", arch, 32, 132, 50 << 20, 80 << 30)
    if wave_size_of(arch) == 64:
        return Facts("hip", "any", arch, 64, 304, 256 << 20, 192 << 30)
    return Facts("hip", "any", arch, 32, 96, 96 << 20, 24 << 30, units_per_processor=2)


class Explaining:
    def __init__(self, engine: Engine, request: ExplainRequest) -> None:
        device, self._wants_assembly = engine.device, request.assembly
        self._compiler = compiler_for(request.arch, device.compiler)
        views = {field: View.of(tensor) for field, tensor in inputs_of(request).items()}
        operation = request.request()
        arithmetic = Arithmetic.of(operation)
        if request.arch and self._compiler is not device.compiler:
            work = Workspace(_large_gpu(request.arch), views, arithmetic=arithmetic)
            self._plan = plan_views(operation, work)
        else:
            work = Workspace(device.facts, views, arithmetic=arithmetic)
            self._plan = plan_views(operation, work, engine.tuning.find)

    def tickets(self, builds: Builds) -> Iterator[Ticket]:
        compiler = self._compiler
        for launch in self._plan.launches:
            source = render(launch.kernel)
            text = compiler.unit(source) if isinstance(compiler, HostCompiler) else source
            yield builds.request_built_in(compiler.recipe, text, assembly=self._wants_assembly)

    def report(self, builds: Sequence[Build]) -> Explanation:
        return Explanation(
            arch=self._plan.facts.target,
            instance=self._plan.instance,
            log="\n".join(filter(None, (build.log for build in builds))),
            kernels=list(map(self._explained, self._plan.launches, builds)),
        )

    def _explained(self, launch: Launch, build: Build) -> ExplainedKernel:
        return ExplainedKernel(
            **dict(build.kernels["kernel"]) | {"name": launch.kernel.path},
            source=render(launch.kernel),
            grid=launch.blocks,
            block=launch.threads,
            args=list(map(self._argument, launch.words)),
        )

    def _argument(self, word: Word) -> int | float | str:
        if not isinstance(word, Descriptor):
            return 0 if word is None else word
        outputs = {tensor.buffer: name for name, tensor in self._plan.outputs.items()}
        name = outputs.get(word.buffer, word.buffer)
        return f"{name}+{word.offset}" if word.offset else name
