"""Every case, for `kernelserve check` and for the project's own tests.

Each new combination of operation, types, options and axes costs a compile, while new data is
nearly free. So the cases cover the combinations pairwise, and give each every kind of data.
"""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from kernelserve_cli.check.case import Case
from kernelserve_cli.check.cases import (
    batchnorm,
    distributions,
    expressions,
    functions,
    gradients,
    instances,
    layernorm,
    norms,
    pitfalls,
    quantize,
    reduce,
    statistics,
    types,
    views,
)

_MODULES = (
    *(instances, layernorm, reduce, pitfalls, norms, functions, views),
    *(types, expressions, statistics, distributions, quantize, gradients, batchnorm),
)
CASES = tuple(case for module in _MODULES for case in module.cases)

QUICK = (
    "instances/reference-8x511",
    "layernorm/odd-rows-float32",
    "layernorm/split-rows-float32",
    "layernorm/columns-bfloat16",
    "layernorm/residual-float16",
    "reduce/add-odd-rows-float32",
    "reduce/add-narrow-columns-float32",
    "reduce/max-split-rows-float32",
    "reduce/max-columns-float32",
    "reduce/norm2-*-float64",
    "reduce/min-*-int8",
    "reduce/scaled-with-prior",
    "rmsnorm/odd-rows-*",
    "groupnorm/channels-first",
    "softmax/odd-rows-*",
    "quantize/rmsnorm-rows",
    "quantize/odd-rows-*",
    "histogram/split-rows-float32",
    "quantile/split-rows-float32",
    "describe/split-rows-*",
    "logsumexp/odd-rows-*",
    "compare/split-rows-*",
    "layernorm_backward/odd-rows-float32",
    "rmsnorm_backward/rows-float32",
    "groupnorm_backward/channels-last",
    "softmax_backward/odd-rows-float32",
    "batchnorm/channels-first",
    "batchnorm_backward/channels-first",
    "pitfalls/gradient-of-alternating-signs",
    "map/fast-chain",
    "views/pad",
)


def select(patterns: Sequence[str] = (), *, quick: bool = False) -> list[Case]:
    """The cases whose names hold any of the patterns, in which `*` stands for anything."""
    return [
        case
        for case in CASES
        if (not quick or any(fnmatchcase(case.name, pattern) for pattern in QUICK))
        and (not patterns or any(fnmatchcase(case.name, f"*{part}*") for part in patterns))
    ]
