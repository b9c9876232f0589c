"""What `kernelserve diff` found, as a table and as JSON."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import partial
from typing import Self

from kernelserve_api.fields import strict
from kernelserve_api.printing import escaped
from kernelserve_cli.display import figure, heading, print_table

Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Shapes:
    a: Shape
    b: Shape


@dataclass(frozen=True, slots=True)
class Worst:
    """The element that is furthest beyond its tolerance."""

    index: Shape
    a: float
    b: float

    def __str__(self) -> str:
        """With as many digits as it takes to tell the two apart."""
        spellings = ((figure(self.a, digits), figure(self.b, digits)) for digits in (6, 9, 17))
        a, b = next((pair for pair in spellings if pair[0] != pair[1]), (self.a, self.b))
        return f"{a} vs {b} at {list(self.index)}"


@dataclass(frozen=True, slots=True)
class Compared:
    shape: Shape
    dtypes: tuple[str, str]
    mismatches: int
    max_abs_error: float
    rel_l2_error: float
    bias: float
    worst: Worst | None

    @property
    def badness(self) -> tuple[float, ...]:
        """The errors leave out NaN and infinities, so a mismatch of those outranks any error."""
        is_finite = not self.worst or (math.isfinite(self.worst.a) and math.isfinite(self.worst.b))
        errors = (0 if math.isnan(e) else e for e in (self.rel_l2_error, self.max_abs_error))
        return (self.mismatches > 0, not is_finite, *errors, self.mismatches)

    def cells(self) -> tuple[str, ...]:
        kind = heading("/".join(dict.fromkeys(self.dtypes)), self.shape)
        errors = (figure(e, 3) for e in (self.max_abs_error, self.rel_l2_error, self.bias))
        return (kind, str(self.mismatches), *errors, str(self.worst or ""))


@dataclass(frozen=True, slots=True)
class Differences:
    tensors: Mapping[str, Compared]
    """The worst first."""
    only_in_a: list[str]
    only_in_b: list[str]
    different_shapes: Mapping[str, Shapes]
    not_compared: Mapping[str, str]

    @classmethod
    def of(
        cls,
        pairs: Mapping[str, Compared | Shapes],
        only_in_a: list[str],
        only_in_b: list[str],
        failures: Mapping[str, str],
    ) -> Self:
        compared = [(name, each) for name, each in pairs.items() if isinstance(each, Compared)]
        compared.sort(key=lambda item: item[1].badness, reverse=True)
        shapes = {name: each for name, each in pairs.items() if isinstance(each, Shapes)}
        return cls(dict(compared), only_in_a, only_in_b, shapes, failures)

    @property
    def agree(self) -> bool:
        return not (self._differing or self.not_compared)

    @property
    def _differing(self) -> int:
        unmatched = len(self.only_in_a) + len(self.only_in_b) + len(self.different_shapes)
        return unmatched + sum(each.mismatches > 0 for each in self.tensors.values())

    def json(self) -> str:
        fields = partial(asdict, dict_factory=lambda pairs: {k: strict(v) for k, v in pairs})
        report = {
            "agree": self.agree,
            "tensors": [{"name": name, **fields(each)} for name, each in self.tensors.items()],
            "only_in_a": self.only_in_a,
            "only_in_b": self.only_in_b,
            "different_shapes": [
                {"name": n, **fields(s)} for n, s in self.different_shapes.items()
            ],
            "not_compared": [{"name": n, "error": cause} for n, cause in self.not_compared.items()],
        }
        return json.dumps(report, indent=2)  # Pydantic's fails on a file's name that is not UTF-8.

    def print(self, a: str, b: str) -> None:
        if self.tensors:
            figures = ("mismatches", "max_abs_error", "rel_l2_error", "bias", "worst")
            rows = ((name, *each.cells()) for name, each in self.tensors.items())
            print_table(("tensor", "type"), figures, rows)
        for path, names in ((a, self.only_in_a), (b, self.only_in_b)):
            for name in names:
                print(escaped(f"only in {path}: {name}"))
        for name, shapes in self.different_shapes.items():
            print(escaped(f"{name}: the shapes differ: {list(shapes.a)} vs {list(shapes.b)}"))
        agreeing = sum(not each.mismatches for each in self.tensors.values())
        if total := agreeing + self._differing:
            print(f"{self._differing} of {total} tensors differ")
