"""Take a softmax of your own through three versions: check each, tune it, and time it."""

import argparse
import sys
from pathlib import Path

from kernelserve import EvaluateRequest, Launch, Out, Random
from kernelserve_cli.connection import connect

SOURCE = Path(__file__).with_suffix(".hip").read_text()
BLOCKS: dict[str, list[int | str]] = {
    "plain": ["PER_BLOCK"],
    "coalesced": [32, "PER_BLOCK"],
    "in_registers": [32, "PER_BLOCK"],
}
ROWS_PER_BLOCK = {"plain": [32], "coalesced": [4], "in_registers": [2, 4, 8]}


def job(kernel: str, rows: int = 4096, length: int = 1000) -> EvaluateRequest:
    grid = "(ROWS + PER_BLOCK - 1) // PER_BLOCK"
    return EvaluateRequest(
        source=SOURCE,
        defines={"ROWS": rows, "N": length, "PER_BLOCK": 4},
        inputs={"x": Random((rows, length), "float32")},
        outputs={"y": Out((rows, length), "float32")},
        launches=[Launch(kernel, grid=grid, block=BLOCKS[kernel], args=["x", "y"])],
        expected={"y": {"operation": "softmax", "x": {"ref": "x"}}},
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4096)
    parser.add_argument("--url", help="a service that has --allow-kernels")
    parser.add_argument("--device", help="for a private service")
    options = parser.parse_args()

    print("kernel        rows a block  max error        ms  of a copy  of the built-in")
    with connect(options.url, None, options.device, None, allow_kernels=True) as ks:
        for kernel, choices in ROWS_PER_BLOCK.items():
            report = ks.evaluate(
                job(kernel, options.rows), tune={"PER_BLOCK": choices}, stress=True
            )
            best = report.results[0]
            if best.status != "passed":
                sys.exit(f"{kernel}: {best.status}: {best.message}")
            speed = "  (the simulator gives no times)"
            if best.kernel_ms:
                speed = f"{best.kernel_ms:10.4f}{best.copy_share:11.0%}{best.speedup:17.0%}"
            print(f"{kernel:14}{best.defines['PER_BLOCK']:12}{best.max_abs_error:11.1e}{speed}")


if __name__ == "__main__":
    main()
