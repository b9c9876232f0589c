"""The problems to time. On a GPU each is several times the size of the L2 cache."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from pathlib import Path

from kernelserve_api.dtypes import DType

EPSILON = 1e-5
GROUPS = 32
CPU_SHRINK = 8
"""On the CPU, each case's longest axis is divided by this."""

Shape = tuple[int, ...]

_FAMILY = ("rmsnorm", "softmax", "residual", "swish")
# These show whether the planner's rules hold away from the suite.
_OTHER_ROWS = [(1048576, 80), (262144, 384), (65536, 1600), (16384, 5120), (2048, 50257)]
_OTHER_REDUCTIONS = [
    ((20000000, 5), (1,)),
    ((1000000, 100), (1,)),
    ((300, 400001), (1,)),
    ((1000003, 100), (0,)),
    ((12, 9000000), (0,)),
    ((4096, 700, 40), (1,)),
    ((4096, 512, 7, 7), (0, 2, 3)),
]


@dataclass(frozen=True, slots=True)
class Case:
    group: str
    work: str
    """A reduction of the suite, a normalization, `residual` (layernorm) or `swish` (map)."""
    dtype: str
    shape: Shape
    axes: Shape = (1,)

    @property
    def is_reduction(self) -> bool:
        return self.work[0].isupper()

    @property
    def problem(self) -> str:
        shape = "x".join(map(str, self.shape))
        return f"{shape} over {','.join(map(str, self.axes))}" if self.is_reduction else shape

    @property
    def name(self) -> str:
        return f"{self.group}/{self.work} {self.dtype} {self.problem}"

    @property
    def length(self) -> int:
        return prod(self.shape[axis] for axis in self.axes)

    @property
    def input_bytes(self) -> int:
        return prod(self.shape) * DType(self.dtype).itemsize

    @property
    def moved_bytes(self) -> int:
        """A reduction counts x alone, and the others every tensor of its size."""
        return self.input_bytes * (1 if self.is_reduction else 4 if self.work == "residual" else 2)

    @property
    def operands(self) -> dict[str, Shape]:
        """The shapes of the inputs, by field."""
        vectors = {"rmsnorm": ["gamma"]}.get(self.work, [])
        if self.work in ("layernorm", "residual", "groupnorm"):
            vectors = ["gamma", "beta"]
        whole = ["x", "residual"] if self.work == "residual" else ["x"]
        return dict.fromkeys(whole, self.shape) | dict.fromkeys(vectors, self.shape[1:2])

    def shrunk(self, factor: int) -> "Case":
        shape = list(self.shape)
        # The channels of a groupnorm have to stay a multiple of its groups.
        axis = 0 if self.work == "groupnorm" else shape.index(max(shape))
        shape[axis] = max(shape[axis] // factor, 1)
        return replace(self, shape=tuple(shape))


def all_cases() -> Iterator[Case]:
    suite = json.loads(Path(__file__).with_name("suite.json").read_text(encoding="utf-8"))
    rows, reductions = suite["layernorm"], suite["reduce"]
    for shape, dtype in product(rows["shapes"], rows["dtypes"]):
        yield Case("layernorm", "layernorm", dtype, tuple(shape))
    for problem, dtype, op in product(*(reductions[key] for key in ("problems", "dtypes", "ops"))):
        yield Case("reduce", op, dtype, tuple(problem["shape"]), tuple(problem["axes"]))
    for work, dtype in product(_FAMILY, rows["dtypes"]):
        yield Case("family", work, dtype, (32768, 4096))
    for dtype in rows["dtypes"]:
        yield Case("family", "groupnorm", dtype, (32, 320, 64, 64))
    for shape, dtype in product(_OTHER_ROWS, ("float32", "float16")):
        yield Case("other", "layernorm", dtype, shape)
    for shape, axes in _OTHER_REDUCTIONS:
        yield Case("other", "ADD", "float32", shape, axes)
        yield Case("other", "MAX+indices", "bfloat16", shape, axes)
