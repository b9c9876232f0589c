"""A file's tensors, as a command names them: FILE, or FILE:NAME."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from typing import Self

import numpy as np

from kernelserve_api.dtypes import DType
from kernelserve_api.errors import InvalidRequest, KernelServeError, brief
from kernelserve_api.operands import Operand
from kernelserve_api.printing import escaped
from kernelserve_api.tensors import to_operand
from kernelserve_cli.display import heading
from kernelserve_cli.tensor_files.entries import Entries
from kernelserve_cli.tensor_files.formats import STDIN, read_entries

_MAX_NAMES_SHOWN = 8


@dataclass(frozen=True, slots=True)
class TensorFile:
    path: str
    entries: Entries
    is_picked: bool = False
    """Whether the command named one tensor, which is then the only entry."""

    @classmethod
    def open(cls, spec: str, dtype: str | None = None) -> Self:
        """`dtype` is that of tables and bare lists."""
        path, name = _split(spec)
        with _blaming(path):
            entries = read_entries(path, dtype)
            if not entries:
                raise InvalidRequest("it holds no tensor")
            if name is not None and name not in entries:
                raise _no_such(name, entries)
            return cls(path, entries) if name is None else cls(path, {name: entries[name]}, True)

    def load(self, name: str) -> Operand:
        with _blaming(self.place(name)):
            operand = to_operand(self.entries[name].load())
            if not isinstance(operand.source, np.ndarray):
                raise InvalidRequest("it names a tensor that is held elsewhere, and has no data")
            return operand

    def heading(self, name: str) -> str:
        """A tensor's type and shape, or why it cannot be used."""
        try:
            with _blaming(self.place(name)):
                stated = self.entries[name].stated
            if stated is None:
                array = np.asarray(self.load(name).source)
                stated = array.dtype.name, array.shape
        except InvalidRequest as error:
            return str(error)
        return heading(*stated) + ("" if stated[0] in list(DType) else ", unsupported")

    def only(self) -> Operand:
        return self.load(self.only_name())

    def only_name(self) -> str:
        first, *others = self.entries
        if others:
            raise InvalidRequest(
                f"{self.path} holds {_some(self.entries)}: "
                f"pick one, as in {self.path}:{escaped(first)}"
            )
        return first

    def place(self, name: str) -> str:
        return f"{self.path}:{escaped(name)}" if name else self.path


def _split(spec: str) -> tuple[str, str | None]:
    """Both a path and a name may have colons, so the path is the longest part that is a file."""
    parts = spec.split(":")
    for count in range(len(parts), 0, -1):
        path = ":".join(parts[:count])
        with suppress(OSError):
            if path == STDIN or Path(path).exists():
                return path, ":".join(parts[count:]) or None
    return spec, None


@contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidRequest(f"cannot read {place}: {error.strerror or error}") from None
    except KernelServeError as error:
        raise InvalidRequest(f"{place}: {error}") from None
    except MemoryError:
        raise InvalidRequest(f"{place}: it does not fit in memory") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InvalidRequest(f"{place}: the archive cannot be read: {error}") from None


def _some(names: Entries) -> str:
    shown = [escaped(name) for name in islice(names, _MAX_NAMES_SHOWN)]
    more = len(names) - len(shown)
    return ", ".join(shown) + (f" and {more} more, which `kernelserve show` lists" if more else "")


def _no_such(name: str, entries: Entries) -> InvalidRequest:
    if "" in entries:
        return InvalidRequest(f"it is one tensor with no name, so leave out :{name}")
    close = get_close_matches(name, entries, n=1)
    hint = f"did you mean {escaped(close[0])}?" if close else f"it holds {_some(entries)}"
    return InvalidRequest(f"there is no tensor {brief(name)}: {hint}")
