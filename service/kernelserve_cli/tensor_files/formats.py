"""Which format a file has, and the tensors that it holds."""

import mmap
import sys
import zipfile
from collections.abc import Callable
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

from kernelserve_api.dtypes import DType
from kernelserve_api.errors import InvalidRequest
from kernelserve_api.formats import json_text, npy, safetensors
from kernelserve_api.formats.media import Format, sniff
from kernelserve_api.operands import Array
from kernelserve_cli.tensor_files import pytorch, shards, tables
from kernelserve_cli.tensor_files.entries import FORMATS, Entries, LazyTensor

STDIN = "-"

_MAX_JSON_DEPTH = 32
_TENSOR_KEYS = {"dtype", "shape", "data", "base64", "id", "view"}
_ZIP_MAGICS = (b"PK\x03\x04", b"PK\x05\x06")
_PICKLE_MAGIC = b"\x80"
_LFS_POINTER = b"version https://git-lfs"
_SAMPLED_BYTES = 1 << 16


def read_entries(path: str, dtype: str | None) -> Entries:
    wanted = DType.parse(dtype) if dtype else None
    if path != STDIN and Path(path).is_dir():
        path = str(shards.checkpoint_in(Path(path)))
    contents, suffix = _contents(path), Path(path).suffix.lower()
    if not contents:
        raise InvalidRequest(f"it is empty; expected {FORMATS}")
    found, is_mapped = sniff(contents), isinstance(contents.obj, mmap.mmap)
    if contents[: len(_LFS_POINTER)] == _LFS_POINTER:
        raise InvalidRequest("it is a Git LFS pointer, not the file itself: run git lfs pull")
    if found is Format.NPY:
        return {"": LazyTensor(partial(npy.read, contents))}
    if found is Format.SAFETENSORS:
        # A mapping keeps each page that was read, so every tensor gets its own.
        reopen = partial(_contents, path) if is_mapped else lambda: contents
        return _safetensors_entries(contents, reopen)
    if contents[:4] in _ZIP_MAGICS:
        if entries := _npz_entries(path if is_mapped else BytesIO(contents)):
            return entries
        if suffix in pytorch.SUFFIXES:
            return pytorch.read_entries(path, can_map=True)
        raise InvalidRequest(
            "it is a zip archive with no .npy file inside: if PyTorch saved it, "
            "it must be a file whose name ends in .pt"
        )
    if contents[:1] == _PICKLE_MAGIC and suffix in pytorch.SUFFIXES:
        return pytorch.read_entries(path, can_map=False)
    if suffix == ".json" or (
        found is Format.JSON and (suffix not in tables.SUFFIXES or _ends_as_json(contents))
    ):
        return _json_entries(contents, path, dtype)
    if "\0" in _text(contents[:_SAMPLED_BYTES]):
        raise InvalidRequest(f"it is not in a format that kernelserve reads: {FORMATS}")
    return {"": LazyTensor(partial(tables.read, _text(contents), wanted))}


def _contents(path: str) -> memoryview:
    """Mapped, so that one tensor of a large checkpoint costs only its own size."""
    if path == STDIN:
        return memoryview(sys.stdin.buffer.read() if sys.stdin else b"")
    with Path(path).open("rb") as file:
        try:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        except (OSError, ValueError):  # a pipe, or an empty file
            return memoryview(file.read())


def _text(contents: memoryview) -> str:
    """A table's headings may be in any code page, since only its numbers are used."""
    return json_text.decode(contents, errors="replace")


def _ends_as_json(contents: memoryview) -> bool:
    """A table can start with a bracket too, as in `[mV],[mA]`."""
    return _text(contents).rstrip().endswith(("]", "}"))


def _safetensors_entries(contents: memoryview, reopen: Callable[[], memoryview]) -> Entries:
    def lazy(entry: safetensors.HeaderEntry) -> LazyTensor:
        stated = None if entry.dtype in safetensors.DTYPES else (entry.dtype, entry.shape)
        return LazyTensor(lambda: entry.array(reopen()), stated)

    return {name: lazy(entry) for name, entry in safetensors.read_header(contents)[0].items()}


def _npz_entries(source: str | BinaryIO) -> Entries:
    archive = zipfile.ZipFile(source)

    def load(member: str) -> Array:
        return npy.read(memoryview(archive.read(member)))

    members = [member for member in archive.namelist() if member.endswith(".npy")]
    return {member.removesuffix(".npy"): LazyTensor(partial(load, member)) for member in members}


def _json_entries(contents: memoryview, path: str, dtype: str | None) -> Entries:
    """A tensor, an object of named tensors, a reply of the service, or a checkpoint's index."""
    try:
        value = json_text.loads(contents, _MAX_JSON_DEPTH)
    except InvalidRequest as error:
        raise InvalidRequest(f"{error}; expected {FORMATS}") from None

    def load(tensor: Any) -> Any:
        form = tensor if isinstance(tensor, dict) else {"data": tensor}
        return {"dtype": dtype} | form if "data" in form else form

    if not isinstance(value, dict) or (value and value.keys() <= _TENSOR_KEYS):
        value = {"": value}
    elif isinstance(value.get("outputs"), dict):
        value = value["outputs"]
    elif isinstance(files := value.get("weight_map"), dict) and not files.keys() <= _TENSOR_KEYS:
        return shards.Shards(Path(path).parent, files, partial(read_entries, dtype=dtype))
    return {name: LazyTensor(partial(load, tensor)) for name, tensor in value.items()}
