"""Arrays to and from other libraries through DLPack, also of the types that NumPy refuses."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelserve_api.dtypes import DType

CPU = (1, 0)
"""As `__dlpack_device__` names it."""

_UNSIGNED = 1
_BY_CODE = {
    4: DType.BFLOAT16,
    10: DType.FLOAT8_E4M3FN,
    11: DType.FLOAT8_E4M3FNUZ,
    12: DType.FLOAT8_E5M2,
    13: DType.FLOAT8_E5M2FNUZ,
}
_CODES = {dtype: code for code, dtype in _BY_CODE.items()}
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
"""Where the type's code lies in what a capsule points to, by the capsule's name."""

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _type_code(capsule: object) -> ctypes.c_uint8 | None:
    if type(capsule).__name__ == "PyCapsule" and (name := _name_of(capsule)) in _CODE_OFFSETS:
        return ctypes.c_uint8.from_address(_address_of(capsule, name) + _CODE_OFFSETS[name])
    return None


class _AsIntegers:
    """Exports a tensor of such a type as unsigned integers of the same size."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor
        self.replaced: tuple[ctypes.c_uint8, int] | None = None

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._tensor.__dlpack__(**options)
        if (code := _type_code(capsule)) is not None and code.value in _BY_CODE:
            self.replaced, code.value = (code, code.value), _UNSIGNED
        return capsule


def from_dlpack(tensor: Any) -> NDArray[Any]:
    """A view of the tensor's memory."""
    exporter = _AsIntegers(tensor)
    array = np.from_dlpack(exporter)
    if exporter.replaced is None:
        return array
    code, original = exporter.replaced
    code.value = original  # the library may hand out this description again
    return array.view(_BY_CODE[original].numpy)


def to_dlpack(array: NDArray[Any], **options: Any) -> Any:
    """A capsule for the array's memory. `options` are those of `__dlpack__`."""
    if (dtype := DType.of(array.dtype)).is_in_numpy:
        return array.__dlpack__(**options)
    capsule = array.view(f"u{dtype.itemsize}").__dlpack__(**options)
    code = _type_code(capsule)
    assert code is not None
    code.value = _CODES[dtype]
    return capsule
