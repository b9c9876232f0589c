"""One model for each operation. Rules that need a tensor's shape or type are the engine's."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, get_args

from pydantic import BeforeValidator, Field, WithJsonSchema

from kernelserve_api.dtypes import DType
from kernelserve_api.enums import IndicesType, NanPropagation, ReduceTensorIndices, ReduceTensorOp
from kernelserve_api.errors import InvalidRequest, brief
from kernelserve_api.fields import Axes, DTypeField, Finite, Flag, Integer, finite, integer
from kernelserve_api.functions import Function, Functions
from kernelserve_api.instances import LayernormInstance
from kernelserve_api.operands import Operand
from kernelserve_api.quantization import SCALES, Quantization, QuantizedType
from kernelserve_api.replies import Instance
from kernelserve_api.requests.base import Keep, Request, check_names
from kernelserve_api.tensors import Encoding, Name, Tensor
from kernelserve_api.views import Lengths, resolve_axes

MAX_INSTANCE_NAME_LENGTH = 1024


def _one_of(*allowed: DType) -> BeforeValidator:
    def read(value: object) -> DType:
        if (dtype := DType.parse(value)) not in allowed:
            raise InvalidRequest(f"must be one of {', '.join(allowed)}, got {dtype}")
        return dtype

    return BeforeValidator(read)


def _name_if_listed(value: object) -> object:
    return value.name if isinstance(value, Instance) else value


def _instance(value: object) -> str | LayernormInstance:
    value = _name_if_listed(value)
    if not isinstance(value, str):
        return LayernormInstance.parse(value)
    if not value.isascii() or not 0 < len(value) <= MAX_INSTANCE_NAME_LENGTH:
        raise InvalidRequest(f"{brief(value)} is not the name of an instance")
    return value


def _quantization(value: object) -> Quantization:
    is_object = isinstance(value, Mapping | Quantization)
    return Quantization.parse(value) if is_object else Quantization(out_dtype=value)


_ACCUMULATORS = (DType.FLOAT32, DType.FLOAT64)
AccDType = Annotated[
    DType, _one_of(*_ACCUMULATORS), WithJsonSchema({"type": "string", "enum": [*_ACCUMULATORS]})
]
Epsilon = Annotated[float, Field(ge=0), BeforeValidator(finite)]
Groups = Annotated[int, Field(ge=1), BeforeValidator(integer)]
InstanceName = Annotated[Name, BeforeValidator(_name_if_listed)]
NormInstance = Annotated[str | LayernormInstance, BeforeValidator(_instance)]
Quantize = Annotated[
    Quantization,
    BeforeValidator(_quantization, json_schema_input_type=QuantizedType | Quantization),
]


class OperationRequest(Request):
    """A request that runs one operation."""

    operation: ClassVar[str]
    chain_fields: ClassVar[tuple[str, ...]]
    result_type: ClassVar[Callable[..., tuple[Any, ...]] | None] = None
    """The named tuple in which the SDK returns the outputs, if they have one."""

    x: Tensor
    out_dtype: DTypeField | None = None
    """The type of a float result. By default, that of x."""
    acc_dtype: AccDType | None = None
    """The type that the kernel computes in: never narrower than x, and by default float32."""
    fast: Flag = False
    """Let device functions use the hardware's fast, less accurate intrinsics."""
    instance: InstanceName | None = None
    """Pins a kernel instance, by name."""
    keep: Keep = False
    """Leave all outputs, or the named ones, on the device."""
    encoding: Encoding = "data"
    """How a JSON reply holds its tensors."""

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        super().__pydantic_init_subclass__(**kwargs)
        if hasattr(cls, "operation"):
            cls.path = f"/v1/{cls.operation}"
        cls.chain_fields = cls._fields_of(get_args(Functions)[0])
        if "tensor_fields" not in vars(cls):
            cls.tensor_fields = cls._fields_of(Operand, Tensor | None)

    @classmethod
    def _fields_of(cls, *types: object) -> tuple[str, ...]:
        return tuple(name for name, field in cls.model_fields.items() if field.annotation in types)

    @property
    def output_names(self) -> tuple[str, ...]:
        """Every output, in the order that the SDK returns them."""
        return ("y",)

    @property
    def kept(self) -> tuple[str, ...]:
        """The outputs that stay on the device."""
        return self.output_names if self.keep is True else self.keep or ()

    def output_shape(self, name: str, x_shape: Lengths) -> Lengths:
        return x_shape

    def output_dtype(self, name: str, x: DType) -> DType:
        return self.out_dtype or x.as_float

    def accumulator(self, x: DType) -> DType:
        """The float type to compute in."""
        return DType.FLOAT64 if x.as_float is DType.FLOAT64 else self.acc_dtype or DType.FLOAT32

    def _check(self) -> None:
        if isinstance(self.keep, tuple):
            check_names(self.keep, self.output_names, "keep")
        for field in self.chain_fields:
            if chain := getattr(self, field):
                self._check_chain(field, chain)

    def _check_chain(self, field: str, chain: tuple[Function, ...]) -> None:
        if any(function.fn == "sincos" for function in chain):
            message = f"{field}: sincos has two results, so it may stand only in map"
            raise InvalidRequest(message, field=field)


class NormRequest(OperationRequest):
    """An operation that rescales each slice of x."""

    post: Functions = ()
    """Device functions applied to y before it is stored."""
    instance: NormInstance | None = None  # type: ignore[assignment]
    """Pins a kernel instance, by name or by its parameters."""


class AlongAxes(OperationRequest):
    axes: Axes = (-1,)
    """The axes that a slice spans."""

    def _check(self) -> None:
        super()._check()
        if not self.axes:
            raise InvalidRequest(f"axes: {self.operation} needs at least one axis", field="axes")


class _WithStatistics(NormRequest, AlongAxes):
    statistics: ClassVar[tuple[str, ...]]

    gamma: Tensor | None = None
    """A scale, shaped as the axes, or of the rank of x and broadcast against it."""
    residual: Tensor | None = None
    """Added to x first. The total is also returned, as `sum`."""
    epsilon: Epsilon = 1e-5
    stats: Flag = False
    """Also return each slice's statistics."""
    quantize: Quantize | None = None
    """Quantize y before it is rounded: a type's name, or an object of quantize's fields."""
    scale: Tensor | None = None
    """The `scale` of `quantize`, which may also stand there."""
    smooth_scale: Tensor | None = None
    """The `smooth_scale` of `quantize`, which may also stand there."""

    def __init__(self, /, **fields: Any) -> None:
        super().__init__(**self.flattened(fields))

    @classmethod
    def flattened(cls, fields: dict[str, Any]) -> dict[str, Any]:
        given = fields.get("quantize")
        if isinstance(given, Quantization):
            given = {name: getattr(given, name) for name in given.model_fields_set}
        if not isinstance(given, Mapping):
            return fields
        scales = {name: given[name] for name in SCALES if given.get(name) is not None}
        for name in scales:
            if fields.get(name) is not None:
                message = f"{name} is given both within quantize and beside it"
                raise InvalidRequest(message, field=name)
        return fields | scales | {"quantize": {k: v for k, v in given.items() if k not in SCALES}}

    @property
    def output_names(self) -> tuple[str, ...]:
        names = ("y", "scale") if self.quantize else ("y",)
        statistics = self.statistics if self.stats else ()
        return (*names, *statistics) if self.residual is None else (*names, *statistics, "sum")

    def output_shape(self, name: str, x_shape: Lengths) -> Lengths:
        if self.quantize and name == "scale":
            return self.quantize.scale_shape(x_shape)
        return _without(x_shape, self.axes) if name in self.statistics else x_shape

    def output_dtype(self, name: str, x: DType) -> DType:
        if name in self.statistics:
            return self.accumulator(x)
        if self.quantize and name != "sum":
            return DType.FLOAT32 if name == "scale" else self.quantize.out_dtype
        return x.as_float if name == "sum" else super().output_dtype(name, x)

    def _check(self) -> None:
        super()._check()
        if self.quantize is None:
            if self.scale is not None or self.smooth_scale is not None:
                name = "smooth_scale" if self.scale is None else "scale"
                message = f"{name} belongs to quantize, which is not given. The weights are gamma"
                raise InvalidRequest(message, field=name)
        elif self.out_dtype not in (None, self.quantize.out_dtype):
            message = f"out_dtype is {self.out_dtype}, but quantize gives {self.quantize.out_dtype}"
            raise InvalidRequest(message, field="out_dtype")


class LayernormRequest(_WithStatistics):
    """y = (x - mean) * inv_std * gamma + beta, where inv_std = 1 / sqrt(variance + epsilon)."""

    operation = "layernorm"
    tensor_fields = ("x", "gamma", "beta", "residual", *SCALES)  # in the order that users know
    statistics = ("mean", "inv_std")
    example: ClassVar[dict[str, Any]] = {
        "x": {"dtype": "float32", "data": [[1, 2, 3, 4], [2, 4, 6, 9]]},
        "gamma": {"dtype": "float32", "data": [1, 1, 2, 2]},
        "stats": True,
    }

    beta: Tensor | None = None
    """A shift, shaped like gamma."""


class RmsnormRequest(_WithStatistics):
    """y = x * inv_std * gamma, where inv_std = 1 / sqrt(mean of squares + epsilon)."""

    operation = "rmsnorm"
    statistics = ("inv_std",)
    example: ClassVar[dict[str, Any]] = {"x": [[1, 2, 3, 4]], "gamma": [1, 1, 2, 2]}


class GroupnormRequest(NormRequest):
    """Layernorm of each sample's groups of channels, with gamma and beta for each channel."""

    operation = "groupnorm"
    example: ClassVar[dict[str, Any]] = {"x": [[[1, 2], [3, 5], [0, 4], [8, 6]]], "groups": 2}

    groups: Groups
    gamma: Tensor | None = None
    beta: Tensor | None = None
    epsilon: Epsilon = 1e-5
    channel_axis: Integer = 1


class SoftmaxRequest(NormRequest, AlongAxes):
    """y = exp(x) / sum(exp(x)), or its logarithm."""

    operation = "softmax"
    example: ClassVar[dict[str, Any]] = {"x": [[1, 2, 3], [0, "-Infinity", 0]]}

    log: Flag = False


class SlicesRequest(OperationRequest):
    """An operation that sums up each slice of x."""

    axes: Axes | None = None
    """The axes to reduce. By default, all."""
    keepdims: Flag = False

    def output_shape(self, name: str, x_shape: Lengths) -> Lengths:
        if not self.keepdims:
            return _without(x_shape, self.axes)
        reduced = resolve_axes(self.axes, len(x_shape))
        return tuple(1 if axis in reduced else length for axis, length in enumerate(x_shape))

    def _check(self) -> None:
        super()._check()
        if self.out_dtype not in (None, DType.FLOAT64) and "y" not in self.output_names:
            message = f"out_dtype is {self.out_dtype}, but {self.operation} gives int64 and float64"
            raise InvalidRequest(message, field="out_dtype")


_INDEX_TYPES = {
    IndicesType.INDICES_8BIT: DType.INT8,
    IndicesType.INDICES_16BIT: DType.INT16,
    IndicesType.INDICES_32BIT: DType.INT32,
    IndicesType.INDICES_64BIT: DType.INT64,
}


class ReduceRequest(SlicesRequest):
    """y = alpha * post(op(pre(x))) + beta * prior."""

    operation = "reduce"
    example: ClassVar[dict[str, Any]] = {
        "x": [[1, 5, 2], [7, 0, 7]],
        "op": "MAX",
        "axes": [1],
        "indices": "FLATTENED_INDICES",
    }

    op: ReduceTensorOp
    nan_propagation: NanPropagation = NanPropagation.PROPAGATE_NAN
    indices: ReduceTensorIndices = ReduceTensorIndices.NO_INDICES
    indices_type: IndicesType = IndicesType.INDICES_32BIT
    alpha: Finite = 1.0
    beta: Finite = 0.0
    prior: Tensor | None = None
    """Shaped as the result. Not read when beta is 0."""
    pre: Functions = ()
    """Device functions applied to each element."""
    post: Functions = ()
    """Device functions applied to each result."""

    @property
    def output_names(self) -> tuple[str, ...]:
        return ("y", "indices") if self.indices else ("y",)

    def output_dtype(self, name: str, x: DType) -> DType:
        if name == "indices":
            return _INDEX_TYPES[self.indices_type]
        if x.is_float or self.pre:
            return super().output_dtype(name, x)
        if self.op in (ReduceTensorOp.AVG, ReduceTensorOp.NORM2):
            return self.out_dtype or DType.FLOAT64
        is_element = self.op in (ReduceTensorOp.MIN, ReduceTensorOp.MAX)
        return x if is_element or x is DType.UINT64 else DType.INT64

    def _check(self) -> None:
        super()._check()
        if self.indices and not self.op.selects:
            message = f"indices exist for MIN, MAX and AMAX only, and op is {self.op}"
            raise InvalidRequest(message, field="indices")
        if self.beta and self.prior is None:
            raise InvalidRequest(f"prior is required, since beta is {self.beta}", field="prior")


class MapRequest(OperationRequest):
    """An expression, and a chain of device functions, run as one kernel."""

    operation = "map"
    example: ClassVar[dict[str, Any]] = {"x": [0, 1, 2], "steps": ["cos", {"fn": "pow", "base": 2}]}

    steps: Functions = ()
    """`sincos` passes the cosine on, and adds the sine as the output `sin`."""

    @property
    def output_names(self) -> tuple[str, ...]:
        return ("y", "sin") if any(step.fn == "sincos" for step in self.steps) else ("y",)

    def output_dtype(self, name: str, x: DType) -> DType:
        return self.out_dtype or (x.as_float if x.is_float or self.steps else x)

    def _check_chain(self, field: str, chain: tuple[Function, ...]) -> None:
        if (count := sum(function.fn == "sincos" for function in chain)) > 1:
            raise InvalidRequest(f"{field}: sincos may stand once, not {count} times", field=field)


def _without(shape: Lengths, axes: Lengths | None) -> Lengths:
    reduced = resolve_axes(axes, len(shape))
    return tuple(length for axis, length in enumerate(shape) if axis not in reduced)
