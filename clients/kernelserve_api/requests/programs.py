"""Requests that carry a caller's own source: to compile it, to run it, and to judge it."""

import re
from collections.abc import Mapping
from itertools import product
from math import prod
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import BeforeValidator, ConfigDict, Field, PlainSerializer, PlainValidator

from kernelserve_api.errors import InvalidRequest, brief
from kernelserve_api.fields import Flag, finite, integer, sequence
from kernelserve_api.operands import Operand, Ref
from kernelserve_api.requests.base import Keep, Request, check_names
from kernelserve_api.requests.operations import Epsilon, MapRequest, OperationRequest
from kernelserve_api.requests.program_parts import (
    Defines,
    Launches,
    Out,
    Random,
    Reference,
    Source,
    Value,
    by_identifier,
    define,
    kernel_name,
    listed,
    named,
)
from kernelserve_api.requests.table import operation_named
from kernelserve_api.tensors import Encoding, Name, Tensor, operand_to_json, to_operand

MAX_TRIALS = 1000

# These are slow to build, and most programs that import the SDK never use them.
_ON_FIRST_USE = ConfigDict(defer_build=True)

_DOUBLING = """\
__global__ void twice(const float* x, float* y, int n) {
  const int at = blockIdx.x * BLOCK + threadIdx.x;
  if (at < n) y[at] = 2 * x[at];
}
"""
_PROGRAM = {
    "source": _DOUBLING,
    "defines": {"BLOCK": 64},
    "inputs": {"x": {"random": "normal", "shape": [100], "dtype": "float32"}},
    "outputs": {"y": {"shape": [100], "dtype": "float32"}},
    "launches": [
        {"kernel": "twice", "grid": "99 // BLOCK + 1", "block": "BLOCK", "args": ["x", "y", 100]}
    ],
}


def _architecture(value: object) -> str:
    if isinstance(value, str) and re.fullmatch(
        r"gfx[0-9a-f]{3,4}(:[\w:+-]*)?|sm_\d{2,3}[af]?", value
    ):
        return value.partition(":")[0]
    raise InvalidRequest(f"expected an architecture such as gfx942 or sm_90, got {brief(value)}")


Architecture = Annotated[str, BeforeValidator(_architecture)]
Seconds = Annotated[float, Field(gt=0), BeforeValidator(finite)]


class CompileRequest(Request):
    """Compile a source, and report on its kernels."""

    model_config = _ON_FIRST_USE
    path = "/v1/compile"
    example: ClassVar[dict[str, Any]] = {"source": _DOUBLING, "defines": {"BLOCK": 64}}

    source: Source
    defines: Defines = Field(default_factory=dict)
    kernels: Annotated[tuple[str, ...], BeforeValidator(listed(kernel_name))] = ()
    """Instances of templates to compile too, such as `f<float>`."""
    arch: Architecture | None = None
    """By default, the device's."""
    assembly: Flag = False


def _input(value: object) -> Operand | Random:
    is_random = isinstance(value, Random) or (isinstance(value, Mapping) and "random" in value)
    return Random.parse(value) if is_random else to_operand(value)


def _input_to_json(value: Operand | Random) -> dict[str, Any]:
    return value.model_dump(mode="json") if isinstance(value, Random) else operand_to_json(value)


def _output(value: object) -> Out:
    """A tensor stands for an output that starts as a copy of it."""
    is_out = isinstance(value, Mapping) and not value.keys() & {"data", "base64", "id", "ref", "fn"}
    return Out.parse(value) if is_out or isinstance(value, Out) else Out(fill=to_operand(value))


_Input = Annotated[
    Operand | Random,
    PlainValidator(_input, json_schema_input_type=Random | Tensor),
    PlainSerializer(_input_to_json),
]


class Program(Request):
    """A caller's source, its tensors, and the launches to make, in order."""

    model_config = _ON_FIRST_USE
    example: ClassVar[dict[str, Any]] = _PROGRAM

    source: Source
    """HIP or CUDA device code."""
    defines: Defines = Field(default_factory=dict)
    """Each is a number or an identifier."""
    inputs: Annotated[dict[Name, _Input], BeforeValidator(named(_input))] = Field(
        default_factory=dict
    )
    outputs: Annotated[dict[Name, Out], BeforeValidator(named(_output))] = Field(
        default_factory=dict
    )
    launches: Launches

    @property
    def given_inputs(self) -> dict[str, Operand]:
        return {name: x for name, x in self.inputs.items() if isinstance(x, Operand)}

    @property
    def random_inputs(self) -> dict[str, Random]:
        return {name: x for name, x in self.inputs.items() if isinstance(x, Random)}

    def operands(self) -> dict[str, Operand]:
        """Every tensor that was given, by its place in the request."""
        inputs = {f"inputs.{name}": x for name, x in self.given_inputs.items()}
        return inputs | {
            f"outputs.{n}.fill": out.fill for n, out in self.outputs.items() if out.fill
        }

    def _check(self) -> None:
        if "__metadata__" in self.inputs | self.outputs:
            raise InvalidRequest("safetensors has no room for a tensor named __metadata__")
        referred = set()
        for place, operand in self.operands().items():
            field = place.partition(".")[0]
            for name in (x.source.name for x in operand.tensors if isinstance(x.source, Ref)):
                if field == "inputs":
                    message = f"inputs: the ref {brief(name)} is not a safetensors body's tensor"
                    raise InvalidRequest(message, field=field)
                check_names([name], self.inputs, field)
                referred.add(name)
        # A ref means an input, and an argument an output. That is clear only where both are used.
        for name in (self.inputs.keys() & self.outputs.keys()) - referred:
            raise InvalidRequest(
                f"{brief(name)} is both an input and an output. To work in place, give the output "
                f'the fill {{"ref": {brief(name)}}}',
                field="outputs",
            )
        self._check_arguments(self.launches, "launches")

    def _check_arguments(self, launches: Launches, field: str) -> None:
        for launch in launches:
            check_names(launch.tensors, {**self.inputs, **self.outputs, **self.defines}, field)


class ProgramRequest(Program):
    """A program, and how to run it."""

    seed: Annotated[int, Field(ge=0, lt=2**64), BeforeValidator(integer)] | None = None
    """Of the random inputs. By default, a new one."""
    timeout_s: Seconds = 10.0
    """For one run of the launches."""


class LaunchRequest(ProgramRequest):
    """Run a caller's own kernels, and return their outputs."""

    path = "/v1/launch"

    keep: Keep = False
    """Leave all outputs, or the named ones, on the device."""
    encoding: Encoding = "data"
    """How a JSON reply holds its tensors."""

    @property
    def output_names(self) -> tuple[str, ...]:
        return tuple(self.outputs)

    @property
    def kept(self) -> tuple[str, ...]:
        """The outputs that stay on the device."""
        return self.output_names if self.keep is True else self.keep or ()

    def _check(self) -> None:
        super()._check()
        check_names(self.kept, self.outputs, "keep")


class Expected(NamedTuple):
    """An output of a built-in operation. A tensor or an expression is the `y` of a `map`."""

    request: OperationRequest
    output: str = "y"


def _expected(value: object) -> Expected:
    if isinstance(value, Mapping) and "operation" in value:
        fields = dict(value)
        output = fields.pop("output", None)
        request = operation_named(fields.pop("operation")).parse(fields)
        value = Expected(request, "y" if output is None else output)
    elif not isinstance(value, Expected):
        value = Expected(value if isinstance(value, OperationRequest) else MapRequest(x=value))
    check_names([value.output], value.request.output_names, "output")
    return value


def _expected_to_json(expected: Expected) -> dict[str, Any]:
    request, output = expected
    fields = request.model_dump(mode="json", exclude_unset=True)
    return {"operation": request.operation, "output": output, **fields}


def _choices(value: object) -> tuple[Value, ...]:
    if not len(sequence(value)):
        raise InvalidRequest("expected at least one value")
    return tuple(dict.fromkeys(listed(define)(value)))


_Expected = Annotated[
    Expected,
    PlainValidator(_expected, json_schema_input_type=Tensor | dict[str, Any]),
    PlainSerializer(_expected_to_json),
]


class EvaluateRequest(ProgramRequest):
    """Check a caller's own kernels against what they should compute, and time them."""

    path = "/v1/evaluate"
    example: ClassVar[dict[str, Any]] = _PROGRAM | {
        "expected": {"y": {"fn": "mul", "args": [{"ref": "x"}, 2]}}
    }

    expected: Annotated[dict[str, _Expected], BeforeValidator(named(_expected))] = Field(
        default_factory=dict
    )
    """For each output to check: a tensor, an expression, or an operation with its fields."""
    reference: Annotated[Reference, BeforeValidator(Reference.parse)] | None = None
    """In place of `expected`."""
    rtol: Epsilon | None = None
    """By default, that of the output's type."""
    atol: Epsilon | None = None
    """By default, `rtol` times the root mean square of what is expected."""
    trials: Annotated[int, Field(ge=1, le=MAX_TRIALS), BeforeValidator(integer)] = 3
    stress: Flag = False
    """Also try large means, outliers, constant rows and extremes."""
    tune: Annotated[dict[str, tuple[Value, ...]], BeforeValidator(by_identifier(_choices))] = Field(
        default_factory=dict
    )
    """Values for defines. Each combination is checked and timed."""
    time_limit_s: Seconds = 60.0
    """No variant starts after this."""

    @property
    def variant_count(self) -> int:
        return prod(map(len, self.tune.values()))

    @property
    def variants(self) -> list[dict[str, Value]]:
        combinations = product(*self.tune.values())
        return [self.defines | dict(zip(self.tune, each, strict=True)) for each in combinations]

    @property
    def usual_defines(self) -> dict[str, Value]:
        """With the first value of each that only `tune` has."""
        return {name: values[0] for name, values in self.tune.items()} | self.defines

    @property
    def reference_defines(self) -> dict[str, Value]:
        """The same for every variant, so that the reference is compiled once."""
        return self.usual_defines | (self.reference.defines if self.reference else {})

    @property
    def checked(self) -> list[str]:
        """The outputs that are not scratch."""
        if self.reference is None:
            return list(self.expected)
        passed = {name for launch in self.reference.launches for name in launch.tensors}
        return [name for name in self.reference.outputs or self.outputs if name in passed]

    def operands(self) -> dict[str, Operand]:
        return super().operands() | {
            f"expected.{name}.{field}": operand
            for name, (request, _) in self.expected.items()
            for field, operand in request.operands().items()
        }

    def _check(self) -> None:
        super()._check()
        if bool(self.expected) == bool(self.reference):
            message = "say what is right: give either expected or reference"
            raise InvalidRequest(message, field="expected")
        check_names(self.expected, self.outputs, "expected")
        if self.reference:
            self._check_arguments(self.reference.launches, "reference")
            check_names(self.reference.outputs or (), self.outputs, "reference")
            check_names(self.reference.outputs or (), self.checked, "reference")
            if not self.checked:
                raise InvalidRequest("reference: its launches name no output", field="reference")
        if self.stress and not any(x.dtype.is_float for x in self.random_inputs.values()):
            raise InvalidRequest("stress needs a Random input of a float type", field="stress")
