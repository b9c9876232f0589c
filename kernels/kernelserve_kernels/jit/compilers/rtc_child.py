"""One compile by hiprtc or NVRTC, as a script: `rtc_child.py API LIBRARY SOURCE -o OUTPUT FLAG...`.

The two have one C interface under two prefixes. This calls it directly and imports little, because
each compile pays for the start.
"""

import ctypes
import resource
import sys
from contextlib import suppress
from os.path import dirname, join
from typing import Any

# By prefix: the source's name in the log, and the library's word for machine code.
_NAMES = {"hiprtc": (b"kernel.hip", "Code"), "nvrtc": (b"kernel.cu", "CUBIN")}


class Rtc:
    """A failure ends the process."""

    def __init__(self, api: str, library: str) -> None:
        # NVRTC 13.0's wheels do not look beside themselves for this.
        if api == "nvrtc":
            with suppress(OSError):
                ctypes.CDLL(join(dirname(library), "libnvrtc-builtins.so.13.0"))
        self._api, self._library, self._program = api, ctypes.CDLL(library), ctypes.c_void_p()

    def create(self, source: bytes) -> None:
        file_name, _ = _NAMES[self._api]
        self._call("CreateProgram", ctypes.byref(self._program), source, file_name, 0, None, None)

    def compile(self, flags: list[str], names: list[str]) -> tuple[bytes, str]:
        """The machine code, which is empty after an error, and the log."""
        for name in names:
            self._call("AddNameExpression", self._program, name.encode())
        options = (ctypes.c_char_p * len(flags))(*map(str.encode, flags))
        status = self._library[f"{self._api}CompileProgram"](self._program, len(flags), options)
        log = self.text("ProgramLog")
        if status:
            return b"", log or f"{self._api}CompileProgram failed with status {status}"
        return self._fetch(_NAMES[self._api][1]), log

    def symbol(self, name: str) -> str:
        """Of one of the `names`. It is empty if that is no kernel's."""
        symbol = ctypes.c_char_p()
        self._library[f"{self._api}GetLoweredName"](
            self._program, name.encode(), ctypes.byref(symbol)
        )
        return (symbol.value or b"").decode()

    def text(self, product: str) -> str:
        return self._fetch(product).decode(errors="replace").rstrip("\0")

    def _fetch(self, product: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"Get{product}Size", self._program, ctypes.byref(size))
        if content := ctypes.create_string_buffer(size.value):
            self._call(f"Get{product}", self._program, content)
        return content.raw

    def _call(self, name: str, *arguments: Any) -> None:
        if status := self._library[self._api + name](*arguments):
            sys.exit(f"{self._api}{name} failed with status {status}")


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _, api, library, source_path, _, output_path, *flags = sys.argv
    compiler = Rtc(api, library)
    with open(source_path, "rb") as source, open(output_path, "wb") as output:
        compiler.create(source.read())
        code, log = compiler.compile(flags, [])
        output.write(code or sys.exit(log))
