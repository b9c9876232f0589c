"""Kinds of shape that are hard to make fast, each drawn anew from the sizes of real models."""

import random
from collections.abc import Iterator
from math import prod

from benchmarks.kernels.cases import KINDS, Case, Shape

CHANNELS_LAST = "Channels-last groupnorm"
SHORT_OUTER, LONG_OUTER = "An outer axis of up to 1,024", "A longer outer axis"
AWKWARD_ROWS = "16-bit rows that are short, or no multiple of 8"
SUMS, FEW_ROWS = "Sums of some tens of MB", "Layernorm of 1 to 64 rows"
SHORT_LAST_AXIS = "A last axis of 2 to 4"

_OF_EACH = 4
_ELEMENTS = 1 << 26
_HIDDEN = (1280, 1600, 2048, 2560, 3072, 3584, 4096, 5120, 7168, 8192)
_VISION_CHANNELS = (96, 192, 256, 384, 512, 768, 1024)
_DIFFUSION_CHANNELS = (128, 256, 320, 512, 640, 960, 1280)
_HEADS = (32, 40, 64, 72, 80, 96)
_ATTENDED = (49, 77, 197, 257, 577, 1500)
_VOCABULARIES = (30522, 32001, 49155, 50257, 51865)
_HALVES = ("bfloat16", "float16")


def drawn_cases(seed: int) -> Iterator[Case]:
    pick = random.Random(seed).choice

    def many(*rest: int, elements: int = _ELEMENTS) -> Shape:
        return (max(elements // prod(rest), 1), *rest)

    def case(kind: str, work: str, dtype: str, shape: Shape, axis: int) -> Case:
        return Case(KINDS, work, dtype, shape, (axis % len(shape),), kind)

    for turn in range(_OF_EACH):
        half, dtype = pick(_HALVES), pick((*_HALVES, "float32"))
        norm, side = pick(("layernorm", "rmsnorm", "softmax")), pick((16, 32, 64, 128))
        yield case(
            CHANNELS_LAST, "groupnorm", dtype, many(side, side, pick(_DIFFUSION_CHANNELS)), -1
        )
        yield case(SHORT_OUTER, norm, dtype, many(pick(_VISION_CHANNELS), pick((28, 56)) ** 2), 1)
        yield case(LONG_OUTER, norm, dtype, many(pick(_HIDDEN))[::-1], 0)
        yield case(AWKWARD_ROWS, pick(("layernorm", "rmsnorm")), half, many(pick(_HEADS)), -1)
        yield case(
            AWKWARD_ROWS, "softmax", half, many(pick((_ATTENDED, _VOCABULARIES)[turn % 2])), -1
        )
        yield case(SUMS, "ADD", half, many(pick(_HIDDEN), elements=pick(range(8, 33)) << 20), turn)
        yield case(FEW_ROWS, "layernorm", dtype, (pick(range(1, 65)), pick(_HIDDEN)), -1)
        points = many(pick((2, 3, 8, 17, 68, 133)), pick((2, 3, 4)), elements=_ELEMENTS // 2)
        yield case(SHORT_LAST_AXIS, ("ADD", "AMAX", "layernorm", "softmax")[turn], dtype, points, 1)
    # Its channels do not start on the boundaries of the cache's sectors.
    yield case(SHORT_OUTER, "layernorm", pick(_HALVES), many(pick(_VISION_CHANNELS), 14 * 14), 1)
