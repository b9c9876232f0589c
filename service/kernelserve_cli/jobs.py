"""Job files: a request in TOML or JSON, whose sources and tensors may stand in other files."""

import tomllib
from pathlib import Path
from typing import Any

from kernelserve_api.errors import InvalidRequest, KernelServeError
from kernelserve_api.formats import json_text
from kernelserve_cli.arguments import as_stated
from kernelserve_cli.tensor_files.reading import TensorFile


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise InvalidRequest(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise InvalidRequest(f"cannot read {path}: save it as UTF-8 text") from None


def read_job(path: Path) -> dict[str, Any]:
    """The paths in a job start at its own folder."""
    text = read_text(path)
    try:
        loads = json_text.loads if text.lstrip().startswith("{") else tomllib.loads
        job = _with_source(loads(text), path.parent)
        if isinstance(job.get("reference"), dict):
            job["reference"] = _with_source(job["reference"], path.parent)
        return {name: _with_tensors(value, path.parent) for name, value in job.items()}
    except (KernelServeError, tomllib.TOMLDecodeError, RecursionError) as error:
        raise InvalidRequest(f"{path}: {error}") from None


def _with_source(fields: dict[str, Any], folder: Path) -> dict[str, Any]:
    if (file := fields.pop("file", None)) is None:
        return fields
    if "source" in fields:
        raise InvalidRequest("give source or file, not both")
    return fields | {"source": read_text(folder / str(file))}


def _with_tensors(value: Any, folder: Path) -> Any:
    """`{file = "x.npy"}` is a tensor. The `dtype` beside it is that of a table."""
    if isinstance(value, list):
        return [_with_tensors(each, folder) for each in value]
    if not isinstance(value, dict):
        return value
    if isinstance(file := value.get("file"), str) and value.keys() <= {"file", "dtype"}:
        path, dtype = str(folder / file), value.get("dtype")
        return as_stated(TensorFile.open(path, dtype).only(), path, dtype)
    return {name: _with_tensors(each, folder) for name, each in value.items()}
