"""Chains of device functions: the `steps` of map, and `pre` and `post` elsewhere."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field, ValidationInfo

from kernelserve_api.errors import InvalidRequest
from kernelserve_api.fields import Finite, Model, at_most, sequence

MAX_CHAIN_LENGTH = 64
"""Each step's constant is a kernel argument, and the room for those is small."""

FunctionName = Literal[
    "abs", "neg", "square", "exp", "exp10", "log", "log2", "log10", "sin", "cos", "tan", "sincos",
    "sqrt", "rsqrt", "sqrt_rd", "sqrt_ru", "sqrt_rz", "sigmoid", "swish", "pow",
    "tanh", "erf", "relu", "gelu", "gelu_tanh", "silu", "log1p", "expm1", "reciprocal", "sign",
    "round", "floor", "ceil",
]  # fmt: skip
FUNCTION_NAMES: tuple[FunctionName, ...] = get_args(FunctionName)


class Function(Model):
    """A device function. `pow` takes a base (base ** x) or an exponent (x ** exponent)."""

    fn: FunctionName
    base: Finite | None = None
    exponent: Finite | None = None

    def _check(self) -> None:
        constants = (self.base is not None) + (self.exponent is not None)
        if self.fn == "pow" and constants != 1:
            raise InvalidRequest('pow takes a base or an exponent, as in {"fn": "pow", "base": 2}')
        if self.fn != "pow" and constants:
            raise InvalidRequest(f"{self.fn} takes no base or exponent")


_BY_NAME: dict[str, Function] = {n: Function(fn=n) for n in FUNCTION_NAMES if n != "pow"}


def _function(value: object) -> Function:
    if isinstance(value, str):
        return _BY_NAME.get(value) or Function(fn=value)
    return Function.parse(value)


def _chain(value: object, info: ValidationInfo) -> Any:
    steps = (value,) if isinstance(value, str | Mapping | Function) else sequence(value)
    return at_most(MAX_CHAIN_LENGTH, steps, "functions", str(info.field_name))


_Link = Annotated[
    Function, BeforeValidator(_function, json_schema_input_type=FunctionName | Function)
]
_Chain = Annotated[tuple[_Link, ...], Field(max_length=MAX_CHAIN_LENGTH, fail_fast=True)]
Functions = Annotated[_Chain, BeforeValidator(_chain, json_schema_input_type=_Chain | _Link)]
