"""Writes the stubs that give the SDK's results exact types. Run it when a signature changes.

A result's type depends on who is called, on the kind of `x`, on `keep`, and on the options that add
outputs. Python can say that only with an overload for each combination. So each signature is
written once, in the SDK, and the request models say how many outputs a combination has.
"""

import ast
from collections.abc import Callable, Iterable, Iterator, Mapping
from inspect import getattr_static
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import kernelserve
from kernelserve_api.fields import Model
from kernelserve_api.requests import OPERATIONS

SDK = Path(__file__).parents[1] / "clients/kernelserve"
MOST_WANTED = 6
"""A batch's `run` with more arguments has exact types only if they are all alike."""

Types = dict[str, str]
"""Annotations, by parameter."""
Outputs = int | str
"""How many there are, or the name of their named tuple."""

# Each option that can add outputs: its types, the default's first, with a value of each type.
FLAGS: dict[str, dict[str, Any]] = {
    "stats": {"Literal[False] | None": False, "Literal[True]": True},
    "training": {"Literal[True] | None": True, "Literal[False]": False},
    "indices": {"_NoIndices": 0, "_Indices": 1},
}
ARGUMENTS: dict[str, dict[str, Any]] = {
    "residual": {"None": None, "TensorLike": True},
    "running_mean": {"None": None, "TensorLike": True},
    "quantize": {"None": None, "DTypeLike | Mapping[str, Any]": True},
    "steps": {"None": (), "Literal['sincos']": [SimpleNamespace(fn="sincos")], "Chain": ()},
}
SWITCHES = FLAGS | ARGUMENTS

HEAD = """\
# Written by scripts/write_stubs.py. Do not edit.
# mypy: disable-error-code="override, overload-overlap"
"""
CLIENT_HEAD = """
from abc import ABCMeta
from collections.abc import Mapping, Sequence
from typing import Any, Generic, Literal, Protocol, SupportsIndex, TypeAlias, TypedDict, TypeVar, \
Unpack, overload

from numpy.typing import DTypeLike

from kernelserve._client.batch import KeepWanted, Wanted
from kernelserve._client.expression import FromTorch
from kernelserve._client.operations import AxesLike, Chain, Number, Operations, TensorLike
from kernelserve_api.operands import Array
from kernelserve_api.pytorch import TorchT, TorchTensor

_NoIndices: TypeAlias = Literal[ReduceTensorIndices.NO_INDICES, 'NO_INDICES', 'no_indices', 0, None]
_Indices: TypeAlias = Literal[ReduceTensorIndices.FLATTENED_INDICES, 'FLATTENED_INDICES', \
'flattened_indices', 1]
_T = TypeVar('_T', covariant=True)
_Remote = TypeVar('_Remote')

class _Promise(Protocol[_T]):
    def _promised(self) -> _T: ...
"""
TORCH_HEAD = """
from typing import Any, Literal, TypedDict, Unpack, overload

from numpy.typing import DTypeLike
from torch import Tensor

from kernelserve._client.clients import Client
from kernelserve._client.operations import AxesLike
from kernelserve_api.instances import LayernormInstance
from kernelserve_api.replies import Instance
"""


class Signature(NamedTuple):
    operation: str
    positional: Types
    required: int
    keywords: Types
    options: Types
    """The keywords that are the same in every overload."""

    @property
    def options_type(self) -> str:
        return "_" + self.operation.title().replace("_", "")

    def declare_options(self) -> str:
        items = ", ".join(f"{name!r}: {kind}" for name, kind in self.options.items())
        return f"{self.options_type} = TypedDict({self.options_type!r}, {{{items}}}, total=False)"

    def spell(self, narrowed: Mapping[str, str], result: str) -> str:
        parameters = [
            f"{name}: {narrowed.get(name, kind)}{' = ...' * (place >= self.required)}"
            for place, (name, kind) in enumerate((self.positional | self.keywords).items())
        ]
        parameters.insert(len(self.positional), "*")
        listed = ", ".join([*parameters, f"**options: Unpack[{self.options_type}]"])
        return f"{self.operation}({listed}) -> {result}".replace("(self: ,", "(self,")


def read_signatures(path: Path) -> Iterator[Signature]:
    nodes = list(ast.walk(ast.parse(path.read_text())))
    classes = {node.name: node for node in nodes if isinstance(node, ast.ClassDef)}

    def keys(typed_dict: ast.expr) -> Types:
        if not (node := classes.get(ast.unparse(typed_dict))):
            return {}
        inherited = {name: kind for base in node.bases for name, kind in keys(base).items()}
        fields = (each for each in node.body if isinstance(each, ast.AnnAssign))
        return inherited | {ast.unparse(f.target): ast.unparse(f.annotation) for f in fields}

    def types(parameters: list[ast.arg]) -> Types:
        return {p.arg: ast.unparse(p.annotation) if p.annotation else "" for p in parameters}

    for node in nodes:
        if isinstance(node, ast.FunctionDef) and node.name in OPERATIONS:
            given, unpacked = node.args, node.args.kwarg and node.args.kwarg.annotation
            assert isinstance(unpacked, ast.Subscript), f"{node.name} needs **options"
            options = types(given.kwonlyargs) | keys(unpacked.slice)
            keywords = {name: options.pop(name) for name in (*SWITCHES, "keep") if name in options}
            required = len(given.args) - len(given.defaults)
            yield Signature(node.name, types(given.args), required, keywords, options)


def returned(outputs: Outputs, tensor: str) -> str:
    if isinstance(outputs, str):
        return f"{outputs}[{tensor}]"
    return tensor if outputs == 1 else f"tuple[{', '.join([tensor] * outputs)}]"


def recorded(outputs: Outputs, tensor: str) -> str:
    """By a batch."""
    return f"Placeholder[{tensor}]" if outputs == 1 else f"_Promised{outputs}[{tensor}]"


def declare_recorded(outputs: Outputs) -> str:
    """A tuple of placeholders that knows what `run` gives for it."""
    return (
        f"\nclass _Promised{outputs}({returned(outputs, 'Placeholder[_T]')}):\n"
        f"    def _promised(self) -> {returned(outputs, '_T')}: ..."
    )


def switches_of(operation: str) -> list[str]:
    """The fields that its model's `output_names` reads."""
    model = OPERATIONS[operation]
    read = model.field_names & set(getattr_static(model, "output_names").fget.__code__.co_names)
    assert read <= SWITCHES.keys(), f"add {read - SWITCHES.keys()} to FLAGS or ARGUMENTS"
    return [name for name in SWITCHES if name in read]


def combinations(operation: str, switches: list[str]) -> Iterator[tuple[Types, Outputs]]:
    """Each choice of the switches' types, with its outputs."""
    model = OPERATIONS[operation]
    for kinds in product(*(SWITCHES[name] for name in switches)):
        choice = dict(zip(switches, kinds, strict=True))
        values = {name: SWITCHES[name][kind] for name, kind in choice.items()}
        count = len(model.model_construct(**values).output_names)
        yield choice, model.result_type.__name__ if model.result_type else count


def overloads(
    signature: Signature,
    kinds: list[tuple[Types, str]],
    result: Callable[[Outputs, str], str] = returned,
    ignored: tuple[str, ...] = (),
) -> Iterator[str]:
    """`kinds` has each class of output, after the types of the arguments that lead to it."""
    operation = signature.operation
    switches = [name for name in switches_of(operation) if name not in ignored]
    for (choice, outputs), (narrowed, tensor) in product(combinations(operation, switches), kinds):
        yield signature.spell(choice | narrowed, result(outputs, tensor))
    # For a flag whose value only the run will tell. The arguments stay apart even here: an array's
    # type holds an Any, so mypy would give up on one that fits two different parameters.
    for choice, outputs in combinations(operation, [n for n in switches if n in ARGUMENTS]):
        yield signature.spell(choice, "Any" if switches else result(outputs, "Any"))


def operations(
    signatures: list[Signature], remote: str, result: Callable[[Outputs, str], str]
) -> Iterator[str]:
    kinds = [
        ({"x": "FromTorch[TorchT]", "keep": "Literal[False] | None"}, "TorchT"),
        ({"keep": "Literal[False] | None"}, "Array"),
        ({"keep": "Literal[True]"}, remote),
    ]
    for signature in signatures:
        yield from overloads(signature, kinds, result)


def runs(method: str, remote: str, result: str = "{}") -> Iterator[str]:
    def spell(wanted: str, keep: str, outputs: str) -> str:
        return f"{method}(self, {wanted}keep: {keep} = ...) -> {result.format(f'tuple[{outputs}]')}"

    yield spell("*, ", "KeepWanted", "Any, ...")
    for places in map(range, range(1, MOST_WANTED + 1)):
        promises = "".join(f"y{place}: _Promise[_T{place}], " for place in places)
        placeholders = "".join(f"y{place}: Placeholder[object], " for place in places)
        yield spell(f"{promises}/, *, ", "Literal[False]", ", ".join(f"_T{p}" for p in places))
        yield spell(f"{placeholders}/, *, ", "Literal[True]", ", ".join([remote] * len(places)))
    for tensor in ("Array", "TorchT", remote):
        yield spell(f"*outputs: Placeholder[{tensor}], ", "Literal[False]", f"{tensor}, ...")
    yield spell("*outputs: Placeholder[object], ", "Literal[True]", f"{remote}, ...")
    yield spell("*outputs: Wanted, ", "KeepWanted", "Any, ...")


def exports(package: Path, redefined: list[str]) -> Iterator[str]:
    """The package's own imports and `__all__`. What the stub redefines is imported as `_Name`."""
    for node in ast.parse((package / "__init__.py").read_text()).body[1:]:
        for alias in node.names if isinstance(node, ast.ImportFrom) else ():
            alias.asname = f"_{alias.name}" if alias.name in redefined else None
        yield ast.unparse(node)


def client_stub() -> Iterator[str]:
    signatures = list(read_signatures(SDK / "_client/operations.py"))
    # Without pydantic's plugin, mypy would let these take only what their fields become.
    models = {
        name: kind
        for name, kind in sorted(vars(kernelserve).items())
        if isinstance(kind, type) and issubclass(kind, Model) and "__init__" not in vars(kind)
    }
    yield HEAD
    yield from exports(SDK, ["AsyncBatch", "AsyncClient", "Batch", "Client", *models])
    yield CLIENT_HEAD
    for name, kind in models.items():
        bases = "".join(
            f", {base.__name__}" for base in kind.__mro__[1:] if base in models.values()
        )
        yield f"class {name}(_{name}{bases}):\n    def __init__(self, **fields: Any) -> None: ..."
    yield from (f"_T{place} = TypeVar('_T{place}')" for place in range(MOST_WANTED))
    yield from (signature.declare_options() for signature in signatures)
    tuples: list[Outputs] = [2, 3, 4, 5, "Comparison", "Description"]
    yield from map(declare_recorded, tuples)
    yield "\nclass _Steps(Operations[Any], Generic[_Remote], metaclass=ABCMeta):"
    yield from overloaded("def", operations(signatures, "_Remote", recorded))
    for prefix, define in (("", "def"), ("Async", "async def")):
        remote, prepared = f"{prefix}RemoteTensor", f"_{prefix}PreparedBatch"
        yield f"\nclass {prefix}Client(_{prefix}Client):"
        yield f"    def batch(self) -> {prefix}Batch: ..."
        yield from overloaded(define, operations(signatures, remote, returned))
        yield f"\nclass {prefix}Batch(_Steps[{remote}], _{prefix}Batch):"
        yield from overloaded(define, runs("run", remote))
        yield from overloaded(define, runs("prepare", remote, prepared + "[{}]"))
        yield f"\nclass {prepared}(Protocol[_T]):"
        of_arrays, of_torch = f"self: {prepared}[tuple[Array, ...]]", "TorchTensor[TorchT]"
        calls = [
            f"__call__({of_arrays}, x: {of_torch}, /, *others: {of_torch}) -> tuple[TorchT, ...]",
            "__call__(self, x: TorchTensor[object], /, *others: TensorLike) -> tuple[Any, ...]",
            "__call__(self, *inputs: TensorLike) -> _T",
        ]
        yield from overloaded(define, calls)


def torch_stub() -> Iterator[str]:
    varying = [s for s in read_signatures(SDK / "torch/_functions.py") if "stats" in s.keywords]
    yield HEAD
    yield from exports(SDK / "torch", [signature.operation for signature in varying])
    yield TORCH_HEAD
    # These functions do not quantize, and they update the running statistics in place.
    ignored = ("quantize", "running_mean", "training")
    for signature in varying:
        yield signature.declare_options()
        spelled = overloads(signature, [({}, "Tensor")], ignored=ignored)
        yield from overloaded("def", (s.replace("TensorLike", "Tensor") for s in spelled), "")


def overloaded(define: str, signatures: Iterable[str], indent: str = "    ") -> Iterator[str]:
    return (f"{indent}@overload\n{indent}{define} {signature}: ..." for signature in signatures)


def stubs() -> dict[Path, str]:
    lines = {SDK / "__init__.pyi": client_stub(), SDK / "torch/__init__.pyi": torch_stub()}
    return {path: "\n".join(each) + "\n" for path, each in lines.items()}


if __name__ == "__main__":
    for path, text in stubs().items():
        path.write_text(text)
