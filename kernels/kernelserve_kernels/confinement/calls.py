"""Taking system calls away from all the threads of a process, by libseccomp."""

import ctypes
import errno
import os
from collections.abc import Iterable
from ctypes import byref, c_uint, c_uint64, c_void_p
from typing import NamedTuple, Self

_ALLOW, _FAIL = 0x7FFF0000, 0x50000
_ALL_THREADS = 4
_DIFFERS, _MASKED_EQUALS = 1, 7


class Only(NamedTuple):
    """A call, when one of its arguments meets a condition."""

    call: str
    position: int
    comparison: int
    first: int
    second: int = 0

    @classmethod
    def unless(cls, call: str, position: int, value: int) -> Self:
        return cls(call, position, _DIFFERS, value)

    @classmethod
    def given(cls, call: str, position: int, value: int) -> Self:
        """For an `int`, whose upper half the kernel ignores."""
        return cls(call, position, _MASKED_EQUALS, 0xFFFFFFFF, value)

    @classmethod
    def without(cls, call: str, position: int, flag: int) -> Self:
        return cls(call, position, _MASKED_EQUALS, flag)


class _Condition(ctypes.Structure):
    _fields_ = (("position", c_uint), ("comparison", c_uint), ("a", c_uint64), ("b", c_uint64))


class Filter:
    """Make it while files can still be read. Then `allow_only` or `refuse` holds for good."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("libseccomp.so.2")
        self._library.seccomp_init.restype = c_void_p

    def allow_only(self, calls: Iterable[str | Only]) -> None:
        self._load(_FAIL | errno.EPERM, _ALLOW, calls)

    def refuse(self, calls: Iterable[str | Only], error: int = errno.EPERM) -> None:
        self._load(_ALLOW, _FAIL | error, calls)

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
