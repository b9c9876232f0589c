"""What a caller waits for when the kernels are its own, and how true their times are.

python -m benchmarks.custom DEVICE

On `cuda`, CuPy times the same kernel beside it. The kernel cache starts empty.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from kernelserve import Client, Launch, Out, Program
from kernelserve_service import embedded

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from softmax import SOURCE, job

SMALL = """
__global__ void small(const float* x, float* y, int fate) {
  if (fate == 1) y[1ll << 40] = 0;
  for (int spin = 0; fate == 2 && spin < SPINS; ++spin) y[0] = *(volatile const float*)x;
  y[threadIdx.x] = x[threadIdx.x];
}
"""
VARIANTS = 32
X = np.arange(64, dtype=np.float32)

_serial_numbers = count()


def ms_of(work: Callable[[], object], repeats: int, before: Callable[[], object] = int) -> float:
    times = []
    for _ in range(repeats):
        before()
        start = time.perf_counter()
        work()
        times.append(1e3 * (time.perf_counter() - start))
    return median(times)


def small(fate: int, on_gpu: bool) -> Program:
    """On a GPU, the kernel that spins ends by itself within seconds."""
    return Program(
        source=SMALL,
        defines={"SPINS": 10**7 if on_gpu else 2**31 - 1},
        inputs={"x": X},
        outputs={"y": Out(X.shape)},
        launches=[Launch("small", 1, X.size, ["x", "y", fate])],
    )


def cupy_ms(rows: int, cache_bytes: int) -> float:
    """As `evaluate` does it: new data, emptied caches, and events that are queued beforehand."""
    import cupy

    defines = job("in_registers", rows).defines
    lines = [f"#define {name} {value}" for name, value in defines.items()]
    lines += ["#define INFINITY __int_as_float(0x7f800000)"]
    lines += ["#define __shfl_xor(...) __shfl_xor_sync(__activemask(), __VA_ARGS__)"]
    lines += [line for line in SOURCE.splitlines() if not line.startswith("#include")]
    lines += ["__global__ void hold() { for (long t = clock64(); clock64() < t + 1000000;); }"]
    module = cupy.RawModule(code="\n".join(lines), name_expressions=["in_registers", "hold"])
    kernel, hold = map(module.get_function, ("in_registers", "hold"))
    x, y = cupy.empty((2, rows, defines["N"]), "float32")
    ballast, times = cupy.ones(cache_bytes // 2, "float32"), []
    for _ in range(15):
        x[:] = cupy.random.standard_normal(x.shape, "float32")
        start, end = cupy.cuda.Event(), cupy.cuda.Event()
        hold((1,), (1,), ())
        ballast.sum()
        start.record()
        kernel((rows // 4,), (32, 4), (x, y))
        end.record()
        end.synchronize()
        times.append(cupy.cuda.get_elapsed_time(start, end))
    return float(median(times))


def measure(ks: Client) -> None:
    device = ks.device()
    on_gpu = device["device"].startswith(("cuda", "hip"))
    rows = 4096 if on_gpu else 16
    softmax = job("in_registers", rows)

    def evaluate(program: Program = softmax, status: str = "passed", **fields: Any) -> Any:
        report = ks.evaluate(program, **fields)
        assert report.results[-1].status == status, report.results[-1].message
        return report.results[0]

    def new_source() -> str:
        return f"{SOURCE}// {next(_serial_numbers)}"

    def row(work: str, figure: str, target: str) -> None:
        print(f"| {work} | {figure} | {target} |", flush=True)

    evaluate()
    print(f"| On {device['model']} | Measured | Target on an H100 |\n|---|---|---|")
    quick = small(0, on_gpu)
    row("`launch` of a cached kernel", f"{ms_of(lambda: ks.launch(quick), 21):.1f} ms", "10 ms")
    row(
        f"`evaluate` of a cached softmax of ({rows}, 1000)",
        f"{ms_of(evaluate, 11):.0f} ms",
        "100 ms",
    )

    asked: dict[str, Any] = {"defines": softmax.defines, "kernels": ["in_registers"]}
    compiling = ms_of(lambda: ks.compile(new_source(), **asked), 5)
    extra = ms_of(lambda: evaluate(source=new_source()), 5) - compiling
    row("the same with a new source", f"{compiling:.0f} + {extra:.0f} ms", "its compile + 150 ms")

    together = ms_of(lambda: evaluate(source=new_source(), tune={"V": range(VARIANTS)}), 1)
    apart = ms_of(lambda: [evaluate(source=new_source()) for _ in range(VARIANTS)], 1)
    row(f"`tune` over {VARIANTS} variants, over separate calls", f"{together / apart:.2f}", "0.25")

    for fate, status in ((1, "fault"), (2, "timeout")):
        failing = partial(evaluate, small(fate, on_gpu), status, expected={"y": X}, timeout_s=0.2)
        row(f"`evaluate` after a {status}", f"{ms_of(evaluate, 3, failing):.0f} ms", "1,000 ms")

    if device["device"].startswith("cuda"):
        ours = median(evaluate().kernel_ms for _ in range(5))
        ratio = ours / cupy_ms(rows, device["cache_bytes"])
        row(f"`kernel_ms`, which is {ours:.4f}, over CuPy's", f"{ratio:.3f}", "0.97 to 1.03")


if __name__ == "__main__":
    (name,) = sys.argv[1:] or sys.exit(__doc__)
    with (
        tempfile.TemporaryDirectory() as cache_dir,
        embedded(name, allow_kernels=True, cache_dir=cache_dir) as url,
        Client(url) as client,
    ):
        measure(client)
