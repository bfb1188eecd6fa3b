"""The few Linux calls that Python's `os` lacks."""

import ctypes
import os

PR_SET_PDEATHSIG = 1
PR_SET_SECCOMP = 22
PR_SET_NO_NEW_PRIVS = 38

_libc = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: object) -> int:
    # Some of these functions are variadic, and read every integer as a whole word.
    words = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    result = getattr(_libc, name)(*words)
    if result == -1:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")
    return result


def prctl(option: int, first: object, second: object = 0) -> None:
    call("prctl", option, first, second, 0, 0)


def drop_privileges() -> None:
    """Give up for good what root, or the owner of a user namespace, could use to undo the confinement."""
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    version_3_for_this_process = (ctypes.c_uint32 * 2)(0x20080522, 0)
    call("capset", version_3_for_this_process, (ctypes.c_uint32 * 6)())
