"""From a program's launches to what a worker runs: sizes worked out, and arguments packed."""

import re
from collections.abc import Collection, Mapping, Sequence
from math import prod

from kernelserve_api.dtypes import DType
from kernelserve_api.elements import array_from_elements
from kernelserve_api.errors import InvalidRequest, brief
from kernelserve_api.requests.program_parts import Launch, Value, calculate
from kernelserve_kernels.devices.driver import Extent
from kernelserve_kernels.ir.plan import MAX_GPU_WORDS, MAX_GRID_THREADS
from kernelserve_kernels.jit.custom.builds import Build, Entry, Parameter
from kernelserve_kernels.sandbox.orders import Call, Piece

_MOST_THREADS, _MOST_SHARED_BYTES = 1024, 1 << 20
_MOST_IN_BLOCK, _MOST_IN_GRID = (1024, 1024, 64), (2**31 - 1, 65535, 65535)
_FLOATS = {
    **dict.fromkeys(("__half", "_Float16"), DType.FLOAT16),
    **dict.fromkeys(("__nv_bfloat16", "__hip_bfloat16", "hip_bfloat16", "__bf16"), DType.BFLOAT16),
    "float": DType.FLOAT32,
    "double": DType.FLOAT64,
}


def kernel_names(launches: Sequence[Launch]) -> list[str]:
    return list(dict.fromkeys(launch.kernel for launch in launches))


def calls_of(
    launches: Sequence[Launch], defines: Mapping[str, Value], build: Build, tensors: Collection[str]
) -> list[Call]:
    """The build must have been asked for `kernel_names`."""
    entries, calls = dict(zip(kernel_names(launches), build.entries, strict=True)), []
    for launch in launches:
        symbol, parameters = entry = entries[launch.kernel]
        try:
            if isinstance(symbol, str) and symbol not in build.kernels:
                raise InvalidRequest("it is not a __global__ function")
            geometry = _geometry(launch, defines)
            arguments = [_value(each, defines, tensors) for each in launch.args]
            calls.append(Call(launch.kernel, symbol, *geometry, _packed(arguments, entry)))
        except InvalidRequest as error:
            signature = f"{launch.kernel}({', '.join(map(_spelled, parameters))})"
            raise InvalidRequest(
                f"{signature}: {error}", code="kernel_launch_error", field="launches"
            ) from None
    return calls


def _value(argument: Value, defines: Mapping[str, Value], tensors: Collection[str]) -> Value:
    if not isinstance(argument, str) or argument in tensors:
        return argument
    if isinstance(value := defines[argument], str):
        raise InvalidRequest(f"{argument} is defined as {value}, which is no number")
    return value


def _spelled(parameter: Parameter) -> str:
    return re.sub(r"^([^*]*) const\b", r"const \1", parameter.type)


def _geometry(launch: Launch, defines: Mapping[str, Value]) -> tuple[Extent, Extent, int]:
    def extent(field: str, most: Extent) -> Extent:
        sizes = [calculate(size, defines) for size in getattr(launch, field)]
        x, y, z = (*sizes, 1, 1)[:3]
        if not all(1 <= size <= top for size, top in zip((x, y, z), most, strict=True)):
            raise InvalidRequest(f"{field} is {brief(sizes)}, but must be from 1 to {list(most)}")
        return x, y, z

    grid, block = extent("grid", _MOST_IN_GRID), extent("block", _MOST_IN_BLOCK)
    if prod(block) > _MOST_THREADS:
        raise InvalidRequest(f"a block has {prod(block)} threads, and the most is {_MOST_THREADS}")
    if (across := grid[0] * block[0]) > MAX_GRID_THREADS:
        raise InvalidRequest(f"the grid is {across} threads wide; the most is {MAX_GRID_THREADS}")
    if not 0 <= (shared_bytes := calculate(launch.shared_bytes, defines)) <= _MOST_SHARED_BYTES:
        raise InvalidRequest(f"shared_bytes is {brief(shared_bytes)}, which no GPU has")
    return grid, block, shared_bytes


def _packed(arguments: Sequence[Value], entry: Entry) -> list[list[Piece]]:
    match entry.parameters:
        case [("Args", nbytes)] if 1 < len(arguments) <= nbytes // 8 <= MAX_GPU_WORDS:
            return [[*map(_word, arguments), bytes(nbytes - 8 * len(arguments))]]
    if len(arguments) != (count := len(entry.parameters)):
        raise InvalidRequest(f"it takes {count} arguments, and args has {len(arguments)}")
    packed = []
    for at, (argument, parameter) in enumerate(zip(arguments, entry.parameters, strict=True)):
        try:
            packed.append([_piece(argument, parameter)])
        except InvalidRequest as error:
            raise InvalidRequest(f"args[{at}] is for {_spelled(parameter)}: {error}") from None
    return packed


def _word(argument: Value) -> Piece:
    """A field of a built-in kernel's `Args`, so that one can be changed and run."""
    if isinstance(argument, str):
        return argument
    integer = DType.INT64 if argument < 0 else DType.UINT64
    dtype = DType.FLOAT64 if isinstance(argument, float) else integer
    return array_from_elements(argument, dtype).tobytes()


def _piece(argument: Value, parameter: Parameter) -> Piece:
    if re.search(r"\*$|^[^<]*\(\*\)", parameter.type):
        if isinstance(argument, str) or argument == 0:
            return argument if isinstance(argument, str) else bytes(8)
        raise InvalidRequest(f"expected a tensor's name, or 0 for null, got {brief(argument)}")
    dtype = _dtype_of(parameter)
    if isinstance(argument, str):
        raise InvalidRequest(f"expected a number, got the tensor {brief(argument)}")
    return array_from_elements(argument, dtype).tobytes()


def _dtype_of(parameter: Parameter) -> DType:
    name, nbytes = parameter
    if name == "bool":
        return DType.BOOL
    if re.fullmatch("(unsigned |signed )?(char|short|int|long|long long)", name):
        return DType(f"{'u' * name.startswith('unsigned')}int{8 * nbytes}")
    if name in _FLOATS:
        return _FLOATS[name]
    raise InvalidRequest("only pointers and numbers can be passed, so pass its fields one by one")
