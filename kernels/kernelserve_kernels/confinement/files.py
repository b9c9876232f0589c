"""Taking files away from a process, by Landlock."""

import ctypes
import errno
import os
import struct
from collections.abc import Iterable

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every processor
_PATH_BENEATH, _NO_NEW_PRIVILEGES = 1, 38
_EXECUTE, _WRITE, _READ, _LIST, _TRUNCATE, _IOCTL = (1 << bit for bit in (0, 1, 2, 3, 14, 15))
_OF_A_FILE = _EXECUTE | _WRITE | _READ | _TRUNCATE | _IOCTL

_libc = ctypes.CDLL(None, use_errno=True)


def keep_only(readable: Iterable[str] = (), writable: Iterable[str] = ()) -> None:
    """From now on, this process and its children can open only these files and folders."""
    if len(os.listdir("/proc/self/task")) > 1:
        raise OSError("Landlock would not bind the threads that have started already")
    ruleset, everything = _new_ruleset()
    rights = dict.fromkeys(readable, _EXECUTE | _READ | _LIST)
    rights |= dict.fromkeys(writable, everything & ~_EXECUTE)
    for path in filter(os.path.exists, rights):
        allowed = rights[path] if os.path.isdir(path) else rights[path] & _OF_A_FILE
        handle = os.open(path, os.O_PATH)
        _call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", allowed, handle), 0)
        os.close(handle)
    _libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_long, (1, 0, 0, 0)))
    _call(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _new_ruleset(rights: int = 2**32 - 1) -> tuple[int, int]:
    """A right that a ruleset leaves out stays allowed, so this finds all that the kernel knows."""
    try:
        return _call(_CREATE_RULESET, struct.pack("Q", rights), 8, 0), rights
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    return _new_ruleset(rights >> 1)


def _call(*arguments: int | bytes) -> int:
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    if (result := int(_libc.syscall(*words))) < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"Landlock, of Linux 5.13 or later, failed: {os.strerror(number)}")
    return result
