"""The base of every request model, and the plain values that their fields hold."""

import math
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from functools import lru_cache
from itertools import repeat
from numbers import Real
from typing import Annotated, Any, ClassVar, Self, TypeVar

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, WithJsonSchema

from kernelserve_api.dtypes import ADDED_FLOATS, DType
from kernelserve_api.errors import InvalidRequest, LimitExceeded, brief
from kernelserve_api.pytorch import from_torch, is_torch

ModelT = TypeVar("ModelT", bound="Model")

MAX_RANK = 12
MAX_ELEMENTS = 2**60 - 1
"""A tensor's size in bytes must fit a signed 64-bit integer."""

NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
"""How strict JSON spells the values that it has no numbers for."""


def strict(value: object) -> object:
    """With its word in place of a float that is not finite."""
    if isinstance(value, float) and not math.isfinite(value):
        return "Infinity" if value > 0 else "-Infinity" if value < 0 else "NaN"
    return value


def _allow_null(schema: dict[str, Any]) -> None:
    null = {"type": "null"}
    for name, field in schema["properties"].items():
        if name not in schema.get("required", ()) and null not in field.get("anyOf", ()):
            notes = {k: field.pop(k) for k in ("title", "description", "default") if k in field}
            choices = field.get("anyOf", [field])
            schema["properties"][name] = {**notes, "anyOf": [*choices, null]}


class Model(BaseModel):
    """An immutable model. None stands for a field's default. Bad input raises `InvalidRequest`."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=True,
        ser_json_inf_nan="strings",
        json_schema_extra=_allow_null,
    )
    field_names: ClassVar[frozenset[str]]

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        cls.field_names = frozenset(cls.model_fields)

    def __init__(self, /, **fields: Any) -> None:
        if not self.field_names.issuperset(fields):
            unknown = next(name for name in fields if name not in self.field_names)
            raise unknown_field(unknown, type(self).model_fields)
        given = {name: value for name, value in fields.items() if value is not None}
        try:
            self.__pydantic_validator__.validate_python(given, self_instance=self)
        except ValidationError as error:
            raise _first_problem(error) from None
        self._check()

    @classmethod
    def model_validate(cls, *args: Any, **kwargs: Any) -> Self:
        try:
            return super().model_validate(*args, **kwargs)
        except ValidationError as error:
            raise _first_problem(error) from None

    @classmethod
    def model_validate_json(cls, *args: Any, **kwargs: Any) -> Self:
        try:
            return super().model_validate_json(*args, **kwargs)
        except ValidationError as error:
            raise _first_problem(error) from None

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Unlike pydantic's, this reads and checks `update` as the constructor would."""
        copied = super().model_copy(deep=deep)
        if not update:
            return copied
        given = {name: getattr(copied, name) for name in copied.model_fields_set}
        return type(self)(**{**given, **update})

    @classmethod
    def parse(cls, value: object) -> Self:
        """The model that a decoded JSON value describes."""
        if isinstance(value, cls):
            return value
        return cls(**mapping(value))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pydantic's own way takes twice the memory, and a long batch has many thousand models."""
        given = _shared(frozenset(self.__pydantic_fields_set__))
        return _restored, (type(self), self.__dict__, given)

    def _check(self) -> None:
        """Enforce the rules that involve several fields."""


@lru_cache(maxsize=1024)
def _shared(names: frozenset[str]) -> set[str]:
    """An immutable model never adds to its set."""
    return set(names)


def _restored(kind: type[ModelT], fields: dict[str, Any], given: set[str]) -> ModelT:
    model = kind.__new__(kind)
    unused = {"__pydantic_extra__": None, "__pydantic_private__": None}
    model.__setstate__({"__dict__": fields, "__pydantic_fields_set__": given, **unused})
    return model


def replaced(model: ModelT, fields: Mapping[str, Any]) -> ModelT:
    """A copy with other values for some fields. It is quick, because they are not checked."""
    given = model.__pydantic_fields_set__.union(fields)
    return _restored(type(model), {**model.__dict__, **fields}, given)


def printable(name: str) -> str:
    """A caller's name for something, shortened and escaped for an error's `field`."""
    return name[:64].encode(errors="backslashreplace").decode()


def unknown_field(name: str, known: Collection[str]) -> InvalidRequest:
    close = get_close_matches(printable(name), known, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"the fields are {', '.join(known)}"
    return InvalidRequest(f"unknown field {brief(name)}: {hint}", field=printable(name))


def _first_problem(error: ValidationError) -> InvalidRequest:
    problem = error.errors(include_url=False)[0]
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, InvalidRequest) and (cause.step is not None or not problem["loc"]):
        return cause
    if not problem["loc"]:
        return InvalidRequest(f"{problem['msg']}, got {brief(problem['input'])}")
    field, *inner = problem["loc"]
    path = str(field) + "".join(f"[{brief(part)}]" for part in inner)
    if problem["type"] == "missing":
        message = f"{path} is required"
    elif cause is not None:
        # A place within an expression continues its field's name.
        message = f"{path}{'' if str(cause).startswith('.args[') else ': '}{cause}"
    else:
        expected = problem["msg"].replace("Input should", "must", 1)
        message = f"{path}: {expected}, got {brief(problem['input'])}"
    return InvalidRequest(message, field=str(field))


def mapping(value: object) -> Mapping[str, Any]:
    if isinstance(value, (dict, Mapping)) and all(map(isinstance, value, repeat(str))):
        return value
    raise InvalidRequest(f"expected an object with named fields, got {brief(value)}")


def unwrapped(value: Any) -> Any:
    """One call's result may be the next one's field, so a tensor of rank 0 is its element."""
    if is_torch(value):
        value = from_torch(value)
    return value[()] if isinstance(value, np.ndarray) and not value.ndim else value


def sequence(value: object) -> Collection[Any]:
    if isinstance(value, list | tuple | range) or isinstance(value := unwrapped(value), np.ndarray):
        return value
    raise InvalidRequest(f"expected a list, got {brief(value)}")


def at_most(
    limit: int, items: Collection[Any], what: str, field: str, flag: str = ""
) -> Collection[Any]:
    """`flag` is the service's setting, if the limit has one."""
    if len(items) > limit:
        message = f"{field} has {len(items)} {what}, over the limit of {limit}"
        raise LimitExceeded(f"{message} ({flag})" if flag else message, field=field)
    return items


def per_axis(value: object) -> Collection[Any]:
    items = sequence(value)
    if len(items) > MAX_RANK:
        raise InvalidRequest(f"{len(items)} axes are too many: the highest rank is {MAX_RANK}")
    return items


def integer(value: object) -> int:
    if type(value) is int:
        return value
    value = unwrapped(value)
    # JSON does not tell 2.0 from 2.
    if isinstance(value, np.integer) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    raise InvalidRequest(f"expected an integer, got {brief(value)}")


def integers(value: object) -> tuple[int, ...]:
    return tuple(map(integer, per_axis(value)))


def number(value: Any) -> float:
    if isinstance(value, str) and value in NON_FINITE:
        return NON_FINITE[value]
    value = unwrapped(value)
    if isinstance(value, (float, Real, ADDED_FLOATS)) and not isinstance(value, bool):
        try:
            return float(value)
        except OverflowError:
            raise InvalidRequest(f"float64 cannot hold {brief(value)}") from None
    raise InvalidRequest(f"expected a number, got {brief(value)}")


def finite(value: object) -> float:
    if math.isfinite(result := number(value)):
        return result
    raise InvalidRequest(f"must be finite, got {result}")


def flag(value: object) -> bool:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    raise InvalidRequest(f"expected true or false, got {brief(value)}")


def checked_shape(value: object) -> tuple[int, ...]:
    lengths = integers(value)
    if lengths and min(lengths) < 0:
        raise InvalidRequest(f"the shape {brief(list(lengths))} has a negative length")
    if math.prod(filter(None, lengths)) > MAX_ELEMENTS:
        raise InvalidRequest(f"the shape {brief(list(lengths))} is too large for 64-bit sizes")
    return lengths


def _axes(value: object) -> tuple[int, ...]:
    value = unwrapped(value)
    return integers(value if isinstance(value, (list, tuple, range, np.ndarray)) else (value,))


def list_schema(items: Mapping[str, Any], limit: int = MAX_RANK) -> dict[str, Any]:
    return {"type": "array", "items": items, "maxItems": limit}


_INTEGER = {"type": "integer"}

Integer = Annotated[int, BeforeValidator(integer)]
Finite = Annotated[float, BeforeValidator(finite)]
Flag = Annotated[bool, BeforeValidator(flag)]
DTypeField = Annotated[DType, BeforeValidator(DType.parse)]
Integers = Annotated[
    tuple[int, ...], BeforeValidator(integers), WithJsonSchema(list_schema(_INTEGER))
]
Shape = Annotated[
    tuple[int, ...],
    BeforeValidator(checked_shape),
    WithJsonSchema(list_schema({"type": "integer", "minimum": 0})),
]
Axes = Annotated[
    tuple[int, ...],
    BeforeValidator(_axes),
    WithJsonSchema({"anyOf": [_INTEGER, list_schema(_INTEGER)]}),
]
