"""One hiprtc compile, as a script: `hiprtc_child.py FLAG... OUTPUT < SOURCE`."""

import resource
import sys
from importlib import import_module
from pathlib import Path
from typing import Any


def main(flags: list[str], output: Path) -> None:
    hiprtc: Any = import_module("rocm.bindings.hiprtc")

    def call(name: str, *arguments: Any) -> Any:
        status, *results = getattr(hiprtc, name)(*arguments)
        if status:
            sys.exit(f"{name}: {status.name}")
        return results[0] if results else None

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    program = call("hiprtcCreateProgram", sys.stdin.buffer.read(), b"kernel.hip", 0, [], [])
    (status,) = hiprtc.hiprtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
    if status:
        if log := bytearray(call("hiprtcGetProgramLogSize", program)):
            call("hiprtcGetProgramLog", program, log)
        sys.exit(log.decode(errors="replace").rstrip("\0") or status.name)
    code = bytearray(call("hiprtcGetCodeSize", program))
    call("hiprtcGetCode", program, code)
    output.write_bytes(code)


if __name__ == "__main__":
    main(sys.argv[1:-1], Path(sys.argv[-1]))
