"""The forms in which a tensor field may be given."""

import array as stdlib_array
import binascii
from collections.abc import Callable
from functools import lru_cache
from inspect import isawaitable
from math import prod
from mmap import mmap
from numbers import Real
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, GetPydanticSchema, StrictStr, TypeAdapter, WithJsonSchema
from pydantic_core import core_schema

from kernelserve_api.dlpack import from_dlpack
from kernelserve_api.dtypes import DType
from kernelserve_api.elements import array_from_elements, elements_of
from kernelserve_api.errors import InvalidRequest, brief
from kernelserve_api.expressions import expression_to_json, is_expression, read_expression
from kernelserve_api.fields import MAX_RANK, NON_FINITE, DTypeField, Finite, Model, Shape, mapping
from kernelserve_api.formulas import ARITY
from kernelserve_api.operands import Array, Computed, Handle, Operand, Ref, Resident
from kernelserve_api.pytorch import from_torch, is_torch, warn_of_lost_gradient
from kernelserve_api.views import View, view_to_json

MAX_NAME_LENGTH = 256

Buffer = bytes | bytearray | memoryview | mmap
Part = bytes | memoryview
Encoding = Literal["data", "base64"]
Name = Annotated[StrictStr, Field(min_length=1, max_length=MAX_NAME_LENGTH)]


_ELEMENT = [{"type": "number"}, {"type": "boolean"}, {"type": "string", "enum": list(NON_FINITE)}]
_NESTED = {"type": "array", "items": {"anyOf": [*_ELEMENT, {"type": "array", "items": {}}]}}
_Elements = Annotated[Any, WithJsonSchema({"anyOf": [_NESTED, *_ELEMENT]})]


class DataTensor(Model):
    """A tensor written out as numbers, in nested lists or in one flat, row-major list."""

    data: _Elements
    dtype: DTypeField | None = None
    shape: Shape | None = None
    view: View = ()

    def source(self) -> Array:
        array = array_from_elements(self.data, self.dtype)
        if self.shape is None:
            return array
        # Empty lists cannot show the axes inside them.
        agrees = array.shape == (self.shape if array.size else self.shape[: array.ndim])
        if agrees or (array.ndim == 1 and array.size == prod(self.shape)):
            return array.reshape(self.shape)
        raise InvalidRequest(
            f"data has shape {list(array.shape)}, but shape is {list(self.shape)} "
            f"({prod(self.shape)} elements)"
        )


class Base64Tensor(Model):
    """A tensor's bytes, little-endian and row-major."""

    dtype: DTypeField
    shape: Shape
    base64: Annotated[StrictStr, Field(json_schema_extra={"contentEncoding": "base64"})]
    view: View = ()

    def source(self) -> Array:
        try:
            # The base64 command wraps its lines.
            unwrapped = self.base64.encode("ascii").translate(None, b" \t\r\n")
            raw = binascii.a2b_base64(unwrapped, strict_mode=True)
        except ValueError as error:
            raise InvalidRequest(f"base64 cannot be decoded: {error}") from None
        if len(raw) != (needed := prod(self.shape) * self.dtype.itemsize):
            raise InvalidRequest(
                f"base64 holds {len(raw)} bytes, but {self.dtype} {list(self.shape)} takes {needed}"
            )
        return np.frombuffer(raw, self.dtype.numpy).reshape(self.shape)


class ResidentTensor(Model):
    """A tensor on the device."""

    id: Name
    dtype: DTypeField | None = None
    shape: Shape | None = None
    view: View = ()

    def source(self) -> Resident:
        return Resident(self.id, self.dtype, self.shape)


class RefTensor(Model):
    """A safetensors body's tensor. In a batch: an input, or `step.output` of an earlier step."""

    ref: Name
    view: View = ()

    def source(self) -> Ref:
        return Ref(self.ref)


_Form = DataTensor | Base64Tensor | ResidentTensor | RefTensor
_FORMS: dict[str, type[_Form]] = {
    "data": DataTensor,
    "base64": Base64Tensor,
    "id": ResidentTensor,
    "ref": RefTensor,
}
_FORM_FIELDS = frozenset().union(*(form.field_names for form in _FORMS.values()))


class ExpressionTensor(Model):
    """A function of tensors, numbers and other expressions."""

    # This is only the schema: validating it would recurse.
    fn: Annotated[str, WithJsonSchema({"type": "string", "enum": list(ARITY)})]
    args: Annotated[list["_Elements | _Form | ExpressionTensor"], Field(min_length=1, max_length=3)]
    dtype: DTypeField | None = None
    """The type that `cast` gives."""
    base: Finite | None = None
    """For a `pow` of one argument, as in a chain."""
    exponent: Finite | None = None
    """For a `pow` of one argument, as in a chain."""


def to_operand(value: Any) -> Operand:
    """Read an array, a torch tensor, an SDK handle, or any JSON form of a tensor."""
    if isinstance(value, Operand):
        return value
    if isinstance(value, dict):
        return _from_object(value)
    if isinstance(value, Handle):
        return value.__operand__()
    if isinstance(value, np.ndarray):
        return Operand(dense(value), origin=value)
    if isinstance(value, np.generic):
        return Operand(dense(value))
    if isinstance(value, Resident | Ref):
        return Operand(value)
    if is_torch(value):
        warn_of_lost_gradient(value)
        return Operand(dense(array := from_torch(value)), from_torch=True, origin=array)
    if hasattr(value, "__array__") or isinstance(value, stdlib_array.array | memoryview):
        try:
            return _foreign(np.asarray, value)
        except InvalidRequest:  # Some libraries give their bfloat16 only through DLPack.
            if not hasattr(value, "__dlpack__"):
                raise
    if hasattr(value, "__dlpack__"):
        return _foreign(from_dlpack, value)
    if isinstance(value, list | tuple | range | Real) or (
        type(value) is str and value in NON_FINITE
    ):
        return Operand(array_from_elements(value))
    raise InvalidRequest(f"expected an array, lists of numbers or a tensor object, {_got(value)}")


def _foreign(read: Callable[[Any], Array], value: object) -> Operand:
    try:
        return Operand(dense(array := read(value)), origin=array)
    except (TypeError, RuntimeError, BufferError) as error:
        raise InvalidRequest(f"NumPy cannot read a {type(value).__name__}: {error}") from None


def _got(value: object) -> str:
    if isawaitable(value):
        return "got a call that was not awaited"
    hint = ': an id is written {"id": ...}, and a file must be loaded' * isinstance(value, str)
    return f"got {brief(value)}{hint}"


def _from_object(value: dict[Any, Any]) -> Operand:
    if len(value) == 1:  # a bare ref or id, of which a long batch has hundreds
        ((key, name),) = value.items()
        is_plain = type(name) is str and name.isascii() and 0 < len(name) <= MAX_NAME_LENGTH
        if is_plain and key in ("ref", "id"):
            return _named(key, name)
    if is_expression(value):
        return read_expression(value, to_operand)
    fields = {k: v for k, v in mapping(value).items() if v is not None or k not in _FORM_FIELDS}
    forms = [form for key, form in _FORMS.items() if key in fields]
    if len(forms) != 1:
        raise InvalidRequest(
            f"a tensor object has exactly one of {', '.join(_FORMS)}, fn, got {brief(list(fields))}"
        )
    tensor = forms[0](**fields)
    return Operand(tensor.source(), tensor.view)


@lru_cache(maxsize=4096)
def _named(key: str, name: str) -> Operand:
    return Operand(Ref(name) if key == "ref" else Resident(name))


class CopyNeeded(Exception):
    """An array cannot be used where it lies, and the caller had not allowed for a copy."""


_NATIVE = frozenset(dtype.numpy for dtype in DType)


def dense(array: Array | np.generic, *, may_copy: bool = True) -> Array:
    """The array in row-major order, aligned and in native byte order. Copied only if need be."""
    if type(array) is np.ndarray and array.dtype in _NATIVE and array.ndim <= MAX_RANK:
        if (flags := array.flags).c_contiguous and flags.aligned:  # nearly every array
            return array
    elif np.ma.is_masked(array):
        raise InvalidRequest("the array has masked elements: pass array.filled(value)")
    if array.ndim > MAX_RANK:
        raise InvalidRequest(f"the rank is {array.ndim}, but the highest is {MAX_RANK}")
    if not (
        may_copy or (array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative)
    ):
        raise CopyNeeded
    result = np.asarray(array, DType.of(array.dtype).numpy, order="C")
    return result if result.flags.aligned else result.copy()


def bytes_of(array: Array) -> memoryview:
    """The memory of a row-major array. The buffer protocol itself refuses bfloat16."""
    return array.ravel().view(np.uint8).data


def tensor_to_json(tensor: Array | Resident, encoding: Encoding = "data") -> dict[str, Any]:
    """A tensor as replies give it."""
    if isinstance(tensor, Resident):
        return {"id": tensor.id, "dtype": tensor.dtype, "shape": tensor.shape}
    described: dict[str, Any] = {"dtype": DType.of(tensor.dtype).value, "shape": list(tensor.shape)}
    if encoding == "base64":
        raw = bytes_of(dense(tensor))
        return described | {"base64": binascii.b2a_base64(raw, newline=False).decode()}
    return described | {"data": elements_of(tensor)}


def operand_to_json(operand: Operand) -> dict[str, Any]:
    source = operand.source
    form: dict[str, Any]
    if isinstance(source, Ref):
        form = {"ref": source.name}
    elif isinstance(source, Resident):
        form = {"id": source.id}
        # The service checks a dtype or shape that the caller stated. Its own need no check.
        if source.replica is None and (source.dtype or source.shape is not None):
            form = tensor_to_json(source)
    elif isinstance(source, Computed):
        form = expression_to_json(source, list(map(operand_to_json, source.tensors)))
    else:
        form = tensor_to_json(source)
    if operand.view:
        form["view"] = view_to_json(operand.view)
    return form


_FIELD = core_schema.no_info_plain_validator_function(
    to_operand, serialization=core_schema.plain_serializer_function_ser_schema(operand_to_json)
)
_ANY_FORM: TypeAdapter[Any] = TypeAdapter(_Elements | _Form | ExpressionTensor)

# PlainValidator would work both schemas out anew for each field, which doubles an import's time.
Tensor = Annotated[
    Operand,
    GetPydanticSchema(lambda *_: _FIELD.copy(), lambda _, spell: spell(_ANY_FORM.core_schema)),
]
