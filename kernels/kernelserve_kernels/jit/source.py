"""Assemble a kernel's whole source text, because hiprtc can include no file."""

import re
from functools import cache
from pathlib import Path

from kernelserve_api.dtypes import DType
from kernelserve_kernels.ir.plan import Kernel, Parameter

SOURCES = Path(__file__).parents[1] / "sources"

_INCLUDE = re.compile(r'^#include "([^"]+)"\n', re.MULTILINE)
_PARAMETERS = '#include "parameters.h"\n'


def cpp_type(dtype: DType) -> str:
    """The name that `common/numbers.h` gives a type: f32, bf16, u8 and so on."""
    return re.sub("loat|nt|(?<=u)int", "", dtype.value)


def render(kernel: Kernel) -> str:
    declarations = "".join(_declare(name, value) for name, value in kernel.parameters)
    return expand(kernel.path).replace(_PARAMETERS, declarations)


@cache
def expand(path: str) -> str:
    """A file's text, with each header in place of its first `#include`."""
    seen: set[str] = set()

    def text_of(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        if name == "parameters.h":
            return _PARAMETERS
        text = (SOURCES / name).read_text(encoding="utf-8").replace("#pragma once\n", "")
        return _INCLUDE.sub(lambda include: text_of(include[1]), text)

    return text_of(path)


def _declare(name: str, value: Parameter) -> str:
    match value:
        case bool():
            return f"constexpr bool {name} = {str(value).lower()};\n"
        case int():
            return f"constexpr int {name} = {value};\n"
        case DType():
            return f"using {name} = {cpp_type(value)};\n"
        case str():
            return f"using {name} = {value};\n"
