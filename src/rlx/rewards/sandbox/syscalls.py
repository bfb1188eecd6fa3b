"""A seccomp filter that allows only what computing needs: no sockets, new processes, signals or tracing."""

import ctypes
import errno
import fcntl
import os
import socket
import termios

from rlx.rewards.sandbox import libc

# Which paths these reach is for `files` to decide. Calls that Landlock does not govern, such as chmod and
# truncate, are left out.
_ALWAYS = """
    read write readv writev pread64 pwrite64 lseek close close_range dup dup2 dup3 pipe pipe2 sendto recvfrom
    recvmsg getsockname
    stat lstat fstat newfstatat statx access faccessat faccessat2 readlink readlinkat getdents64
    getcwd chdir mkdir mkdirat rmdir unlink unlinkat rename renameat renameat2 ftruncate fsync fdatasync
    brk mmap munmap mremap mprotect madvise futex set_robust_list set_tid_address rseq sched_yield
    rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack restart_syscall alarm setitimer getitimer pause
    poll ppoll select pselect6 epoll_create1 epoll_ctl epoll_wait epoll_pwait
    clock_gettime clock_getres clock_nanosleep nanosleep gettimeofday time times getrusage getrandom
    getpid getppid gettid getuid geteuid getgid getegid getrlimit uname sysinfo sched_getaffinity
    exit exit_group
"""
_ALLOW, _FAIL_WITH, _MASKED_EQUAL = 0x7FFF0000, 0x00050000, 7
_OPTIMISE = 8
_CLONE_THREAD = 0x10000
_INT = 0xFFFFFFFF


class _Condition(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_uint),
        ("operator", ctypes.c_int),
        ("mask", ctypes.c_uint64),
        ("value", ctypes.c_uint64),
    )


class Filter(ctypes.Structure):
    """Compiled once, and applied to each program after its fork."""

    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))

    def apply(self) -> None:
        filter_mode = 2
        libc.prctl(libc.PR_SET_SECCOMP, filter_mode, ctypes.byref(self))


def compile_filter() -> Filter:
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    # "No such call" makes the C library try an older one, as it must for clone3, whose flags we cannot see.
    context = ctypes.c_void_p(library.seccomp_init(_FAIL_WITH | errno.ENOSYS))
    # A binary tree loads faster than a list. An older library ignores the request.
    library.seccomp_attr_set(context, _OPTIMISE, 2)

    def allow(name: str, *conditions: _Condition) -> None:
        number = library.seccomp_syscall_resolve_name(name.encode())
        # Negative for a call that this architecture, or this libseccomp, does not have.
        if number >= 0:
            array = (_Condition * len(conditions))(*conditions)
            _check(library.seccomp_rule_add_array(context, _ALLOW, number, len(conditions), array))

    for name in _ALWAYS.split():
        allow(name)
    for name, argument, mask, value in _conditional_calls():
        allow(name, _Condition(argument, _MASKED_EQUAL, mask, value))
    reader, writer = os.pipe()
    _check(library.seccomp_export_bpf(context, writer))
    instructions = os.read(reader, 1 << 16)
    os.close(reader)
    os.close(writer)
    return Filter(len(instructions) // 8, instructions)


def _conditional_calls() -> list[tuple[str, int, int, int]]:
    """Each call is allowed when `arguments[index] & mask == value`."""
    # Not F_SETOWN and its like, through which a file can signal any process.
    commands = (
        fcntl.F_DUPFD,
        fcntl.F_DUPFD_CLOEXEC,
        fcntl.F_GETFD,
        fcntl.F_SETFD,
        fcntl.F_GETFL,
        fcntl.F_SETFL,
    )
    requests = (termios.TCGETS, termios.FIOCLEX, termios.FIONCLEX, termios.FIONBIO)
    # Not read-only with O_TRUNC, which empties a file that early versions of Landlock only let us read.
    modes = ((os.O_TRUNC, 0), (os.O_ACCMODE, os.O_WRONLY), (os.O_ACCMODE, os.O_RDWR))
    return [
        ("clone", 0, _CLONE_THREAD, _CLONE_THREAD),
        ("prlimit64", 0, _INT, 0),
        # For asyncio. Unlike datagram sockets, these can reach nothing but each other.
        ("socketpair", 1, 0xF, socket.SOCK_STREAM),
        *(("fcntl", 1, _INT, command) for command in commands),
        *(("ioctl", 1, _INT, request) for request in requests),
        *((name, index, *mode) for name, index in (("open", 1), ("openat", 2)) for mode in modes),
    ]


def _check(result: int) -> None:
    if result < 0:
        raise OSError(-result, f"libseccomp: {os.strerror(-result)}")
