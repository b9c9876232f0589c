"""The options of a reduction, with Composable Kernel's names and numbers."""

from enum import IntEnum
from numbers import Real
from typing import Any, Self

from pydantic import GetCoreSchemaHandler, GetJsonSchemaHandler
from pydantic_core import CoreSchema, core_schema

from kernelserve_api.errors import InvalidRequest, brief

_ALIASES = {"SUM": "ADD", "PROD": "MUL", "MEAN": "AVG"}


class Option(IntEnum):
    """Read from its number or its name in any letter case, and written as its name."""

    def __str__(self) -> str:
        return self.name

    @classmethod
    def parse(cls, value: object) -> Self:
        if isinstance(value, cls):
            return value
        if isinstance(value, str):
            name = value.upper()
            if (named := cls.__members__.get(_ALIASES.get(name, name))) is not None:
                return named
        # A member of another enum is an integer too, but never what the caller meant.
        if isinstance(value, Real | str) and not isinstance(value, bool | Option):
            for member in cls:
                if value in (member.value, str(member.value)):
                    return member
        choices = ", ".join(f"{member.name} ({member.value})" for member in cls)
        raise InvalidRequest(f"expected one of {choices}, got {brief(value)}")

    @classmethod
    def _missing_(cls, value: object) -> Self:
        return cls.parse(value)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        by_name = core_schema.plain_serializer_function_ser_schema(str, when_used="json")
        return core_schema.no_info_plain_validator_function(cls.parse, serialization=by_name)

    @classmethod
    def __get_pydantic_json_schema__(
        cls, schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> dict[str, Any]:
        names = [*cls.__members__, *(a for a, name in _ALIASES.items() if name in cls.__members__)]
        any_case = "|".join(
            "".join(f"[{c}{c.lower()}]" if c.isalpha() else c for c in name) for name in names
        )
        return {
            "title": cls.__name__,
            "anyOf": [
                {"type": "string", "enum": list(cls.__members__)},
                {"type": "integer", "enum": [member.value for member in cls]},
                {"type": "string", "pattern": f"^({any_case}|[0-{len(cls) - 1}])$"},
            ],
        }


class ReduceTensorOp(Option):
    ADD = 0
    MUL = 1
    MIN = 2
    MAX = 3
    AMAX = 4
    AVG = 5
    NORM1 = 6
    NORM2 = 7
    MUL_NO_ZEROS = 8

    @property
    def selects(self) -> bool:
        """Whether the result is one of the elements, and so has an index."""
        return self in (ReduceTensorOp.MIN, ReduceTensorOp.MAX, ReduceTensorOp.AMAX)


class NanPropagation(Option):
    NOT_PROPAGATE_NAN = 0
    PROPAGATE_NAN = 1


class ReduceTensorIndices(Option):
    NO_INDICES = 0
    FLATTENED_INDICES = 1


class IndicesType(Option):
    INDICES_32BIT = 0
    INDICES_64BIT = 1
    INDICES_16BIT = 2
    INDICES_8BIT = 3
