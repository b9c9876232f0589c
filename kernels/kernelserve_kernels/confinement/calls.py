"""Taking system calls away from all the threads of a process, by libseccomp."""

import ctypes
import errno
import os
from collections.abc import Iterable
from ctypes import byref, c_uint, c_uint64, c_void_p
from typing import NamedTuple

_ALLOW, _REFUSE = 0x7FFF0000, 0x50000 | errno.EPERM
_ALL_THREADS = 4
DIFFERS, MASKED_EQUALS = 1, 7


class Only(NamedTuple):
    """A call, when its argument `differs` from `value`, or is zero under the mask `value`."""

    call: str
    position: int
    comparison: int
    value: int


class _Condition(ctypes.Structure):
    _fields_ = (("position", c_uint), ("comparison", c_uint), ("a", c_uint64), ("b", c_uint64))


class Filter:
    """Make it while files can still be read. Then `allow_only` or `refuse` holds for good."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("libseccomp.so.2")
        self._library.seccomp_init.restype = c_void_p

    def allow_only(self, calls: Iterable[str | Only]) -> None:
        self._load(_REFUSE, _ALLOW, calls)

    def refuse(self, calls: Iterable[str | Only]) -> None:
        self._load(_ALLOW, _REFUSE, calls)

    def _load(self, default: int, action: int, calls: Iterable[str | Only]) -> None:
        library = self._library
        rules = c_void_p(library.seccomp_init(c_uint(default)))
        _check(library.seccomp_attr_set(rules, _ALL_THREADS, 1))
        for call in calls:
            name, *condition = (call,) if isinstance(call, str) else call
            # An older library does not know the newest calls.
            if (number := library.seccomp_syscall_resolve_name(name.encode())) != -1:
                conditions = int(bool(condition)), byref(_Condition(*condition))
                _check(library.seccomp_rule_add_array(rules, c_uint(action), number, *conditions))
        _check(library.seccomp_load(rules))


def _check(status: int) -> None:
    if status:
        raise OSError(-status, f"seccomp failed: {os.strerror(-status)}")
