"""The problems to time. On a GPU each is several times the size of the L2 cache."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, TypeAlias

from kernelserve_api.dtypes import DType

EPSILON = 1e-5
GROUPS = 32
CPU_SHRINK = 8
"""On the CPU, each case's longest axis is divided by this; in training, its batch."""

ANALYSIS = "analysis"
"""The group of expressions, statistics and quantization, whose works are in `analysis.py`."""
TRAINING = "training"
"""The group of backward passes and batchnorm, whose works are operations' names."""
KINDS = "kinds"
"""The group that `kinds.py` draws. Its normalizations may be over any axis."""

Shape = tuple[int, ...]
Tensor: TypeAlias = Any
Tensors: TypeAlias = Mapping[str, Tensor]
Bounded: TypeAlias = dict[str, tuple[Tensor, Tensor]]
"""Each output's right value, and how far off a result may be, or None if it must be exact."""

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
_OF_TWO = ("multiply-add", "max-difference", "compare")
_OF_A_MATRIX = [
    ("multiply-add", ()),
    ("max-difference", (0, 1)),
    ("compare", (0, 1)),
    *(("describe", axes) for axes in ((1,), (0,), (0, 1))),
    ("histogram", (0, 1)),
    ("histogram-one-bin", (0, 1)),
    ("quantile", (0,)),
]
_QUANTIZED_ROWS = [(131072, 768), (32768, 4096), (16384, 7168)]
_BACKWARD_ROWS = [
    (524288, 128),
    (131072, 768),
    (32768, 4096),
    (16384, 8192),
    (4096, 32768),
    (65536, 1023),
]
_OTHER_BACKWARD_ROWS = [
    ("layernorm", "float32", (32768, 4096)),
    ("layernorm", "float16", (65536, 1280)),
    ("layernorm", "bfloat16", (8192, 16384)),
    ("rmsnorm", "float16", (16384, 5120)),
    ("softmax", "float32", (65536, 1024)),
    ("softmax", "bfloat16", (2048, 50257)),
]
# A type, a shape and its channel axis.
_GROUPNORMS = [
    ("bfloat16", (32, 320, 64, 64), 1),
    ("bfloat16", (32, 64, 64, 320), 3),
    ("float32", (256, 256, 32, 32), 1),
    ("float32", (256, 32, 32, 256), 3),
]
_BATCHNORMS = [
    ("bfloat16", (256, 64, 56, 56), 1),
    ("bfloat16", (256, 56, 56, 64), 3),
    ("bfloat16", (256, 14, 14, 1024), 3),
    ("float16", (256, 1024, 14, 14), 1),
]


@dataclass(frozen=True, slots=True)
class Case:
    group: str
    work: str
    """A reduction of the suite, a normalization, `residual` (layernorm), `swish` (map), or
    a work of `analysis.py` or `training.py`."""
    dtype: str
    shape: Shape
    axes: Shape = (1,)
    """Those that are reduced or normalized. Of groupnorm and batchnorm, the channels'."""
    kind: str = ""

    @property
    def is_reduction(self) -> bool:
        """Whether it has no output of the size of x."""
        if self.group == ANALYSIS:
            return bool(self.axes)
        return self.work[0].isupper()

    @property
    def is_backward(self) -> bool:
        return self.work.endswith("_backward")

    @property
    def is_channels_last(self) -> bool:
        return self.work.startswith(("groupnorm", "batchnorm")) and self.axes != (1,)

    @property
    def usual_axis(self) -> int:
        """Where libraries expect the axis of a normalization."""
        return 1 if self.work == "groupnorm" else len(self.shape) - 1

    @property
    def has_unusual_axis(self) -> bool:
        return self.group == KINDS and not self.is_reduction and self.axes != (self.usual_axis,)

    @property
    def quantizes(self) -> bool:
        return self.work.endswith(("-int8", "-fp8"))

    @property
    def problem(self) -> str:
        shape = "x".join(map(str, self.shape))
        if self.is_channels_last:
            return f"{shape} NHWC"
        names_axes = self.is_reduction or self.has_unusual_axis
        return f"{shape} over {','.join(map(str, self.axes))}" if names_axes else shape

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
        """Those of each input and output that has the shape of x."""
        if self.quantizes:
            return self.input_bytes + prod(self.shape)
        outputs = 0 if self.is_reduction else 2 if self.work == "residual" else 1
        return self.input_bytes * (len(self._whole_inputs) + outputs)

    @property
    def _whole_inputs(self) -> list[str]:
        if self.work == "residual":
            return ["x", "residual"]
        if self.is_backward:
            return ["x", "dy"]
        return ["x", "b"] if self.work in _OF_TWO else ["x"]

    @property
    def operands(self) -> dict[str, Shape]:
        """The shapes of the inputs, by field."""
        vectors = ["gamma"] if "norm" in self.work else []
        if self.work in ("layernorm", "residual", "groupnorm", "batchnorm"):
            vectors = ["gamma", "beta"]
        whole = dict.fromkeys(self._whole_inputs, self.shape)
        (axis, *_) = self.axes or (1,)
        return whole | dict.fromkeys(vectors, self.shape[axis : axis + 1])

    def shrunk(self, factor: int) -> "Case":
        shape = list(self.shape)
        # Channels have to stay a multiple of the groups, and a backward pass's long rows long.
        by_batch = self.work == "groupnorm" or self.group == TRAINING
        if self.group == KINDS and prod(shape) < 1 << 20:  # It is meant to be small.
            return self
        axis = 0 if by_batch else shape.index(max(shape))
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
    for (work, axes), dtype in product(_OF_A_MATRIX, rows["dtypes"]):
        yield Case(ANALYSIS, work, dtype, (32768, 4096), axes)
    for dtype in rows["dtypes"]:
        yield Case(ANALYSIS, "logsumexp", dtype, (800, 151936))
    for work in ("quantize", "quantize-groups", "rmsnorm"):
        for to, shape in product(("fp8", "int8"), _QUANTIZED_ROWS):
            yield Case(ANALYSIS, f"{work}-{to}", "bfloat16", shape, ())
    yield from _training_cases()


def _training_cases() -> Iterator[Case]:
    for forward, shape in product(("layernorm", "rmsnorm", "softmax"), _BACKWARD_ROWS):
        yield Case(TRAINING, f"{forward}_backward", "bfloat16", shape)
    for forward, dtype, shape in _OTHER_BACKWARD_ROWS:
        yield Case(TRAINING, f"{forward}_backward", dtype, shape)
    for dtype, images, axis in _GROUPNORMS:
        yield Case(TRAINING, "groupnorm_backward", dtype, images, (axis,))
    for work, (dtype, images, axis) in product(("batchnorm", "batchnorm_backward"), _BATCHNORMS):
        yield Case(TRAINING, work, dtype, images, (axis,))
