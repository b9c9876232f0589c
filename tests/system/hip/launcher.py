"""What the launchers share: building a library, and running a command that loads it."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from kernelserve_kernels.jit.compilers.host import HostCompiler, find_toolchain

HERE = Path(__file__).parent


def build(library, source):
    # The libraries have no libstdc++ to guard their statics, and finding a function twice is fine.
    compiler = HostCompiler(find_toolchain(), ["-O1", "-fno-threadsafe-statics"])
    library.parent.mkdir(parents=True, exist_ok=True)
    library.write_bytes(compiler.compile(source))


def prepend(variable, *folders, to=os.environ):
    """A search path with folders put first."""
    return {variable: os.pathsep.join([*map(str, folders), *filter(None, [to.get(variable)])])}


def launch(environment, command):
    """`environment` builds its libraries in a folder, and returns the variables that find them."""
    if not command:
        sys.exit(sys.modules["__main__"].__doc__)
    with tempfile.TemporaryDirectory(prefix="kernelserve-hip-") as folder:
        variables = environment(Path(folder)) | prepend("PATH", Path(sys.executable).parent)
        with subprocess.Popen(command, env=os.environ | variables) as child:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda number, _: child.send_signal(number))
    sys.exit(child.returncode if child.returncode >= 0 else 128 - child.returncode)
