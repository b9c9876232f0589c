"""Assemble a kernel's whole source text, because hiprtc can include no file."""

import re
from functools import cache
from itertools import pairwise
from pathlib import Path

from kernelserve_api.dtypes import DType
from kernelserve_kernels.ir.descriptor import cpp_type
from kernelserve_kernels.ir.formulas import Struct
from kernelserve_kernels.ir.plan import Kernel, Parameter

SOURCES = Path(__file__).parents[1] / "sources"

_INCLUDE = re.compile(r'^#include "([^"]+)"\n', re.MULTILINE)
_PARAMETERS = '#include "parameters.h"\n'


def render(kernel: Kernel) -> str:
    if kernel.text:
        return kernel.text
    declarations = "".join(_declare(name, value) for name, value in kernel.parameters)
    source = expand(kernel.path).replace(_PARAMETERS, declarations)
    return source + _check_arguments(kernel.signature) if kernel.signature else source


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
        case Struct():
            return f"struct {name} {{\n{value.body}}};\n"
        case str():
            return f"using {name} = {value};\n"


def _check_arguments(signature: str) -> str:
    """Assertions that `Args` has exactly the signature's fields, in order and of the same kinds."""
    words, _, array = signature.partition("\ntrailing ")
    kinds = {field: kind for kind, field in map(str.split, words.splitlines())}
    fields, spare = list(kinds), f"KS_SPARE({array})" if array else "0"
    checks = [f"KS_KIND({field}, {kind})" for field, kind in kinds.items()]
    checks += [f"KS_FIRST({fields[0]})", *(f"KS_NEXT({a}, {b})" for a, b in pairwise(fields))]
    checks += [f"KS_LAST({fields[-1]}, {spare})"]
    return expand("common/arguments.h") + "".join(f"{check};\n" for check in checks)
