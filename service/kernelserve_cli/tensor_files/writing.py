"""Results into files. The extension chooses the format."""

from pathlib import Path
from typing import BinaryIO

import numpy as np

from kernelserve_api.errors import InvalidRequest
from kernelserve_api.formats import npy
from kernelserve_api.formats.media import Format
from kernelserve_api.formats.replies import write_reply
from kernelserve_api.replies import BatchResult, Result

FORMATS = ".npy, .npz, .safetensors or .json"


def check_writable(path: Path, output_names: tuple[str, ...]) -> None:
    """Refuse, before any work, a format that would lose an output."""
    extension = path.suffix.lower()
    if extension not in (".npy", ".npz", ".safetensors", ".json"):
        raise InvalidRequest(f"cannot write {path}: its extension must be {FORMATS}")
    if extension == ".npy" and len(output_names) > 1:
        raise InvalidRequest(
            f"cannot write {path}: .npy holds one array, and the result has "
            f"{', '.join(output_names)}; use .npz, .safetensors or .json"
        )


def write(file: BinaryIO, path: Path, result: Result | BatchResult) -> None:
    """Write a result in the format of `path`. JSON and safetensors are as the service's replies."""
    extension, outputs = path.suffix.lower(), result.outputs
    if extension in (".json", ".safetensors"):
        format = Format.JSON if extension == ".json" else Format.SAFETENSORS
        run = result.run if isinstance(result, Result) else result.runs
        file.writelines(write_reply(outputs, run, format, "data").parts)
    elif lacking := [array.dtype.name for array in outputs.values() if not npy.can_hold(array)]:
        raise InvalidRequest(
            f"cannot write {path}: {extension} has no {lacking[0]}; "
            "use .safetensors or .json, or another --out-dtype"
        )
    elif extension == ".npy":
        file.writelines(npy.write(*outputs.values()))
    else:
        np.savez(file, **outputs)
