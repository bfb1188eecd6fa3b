"""The small confined process that every program is forked from.

A fork inherits all of its parent's memory, so this process never sees a test or a program: each child
receives its job only after the fork.
"""

import gc
import marshal
import os
import resource
import signal
import site
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from rlx.rewards import wire
from rlx.rewards.sandbox import files, libc, roles, syscalls

# Imported once here instead of in every program.
_PRELOADED = "bisect cmath collections copy functools heapq itertools math operator re string typing"
_OPEN_FILES = 64
_STACK_MB = 120


def main(control_fd: int) -> None:
    control = socket.socket(fileno=control_fd)
    settings = marshal.loads(wire.receive(control_fd))
    sys.path[:] = settings["python_path"]
    sys.argv = ["program.py"]
    site.setquit()
    sys.set_int_max_str_digits(0)
    for module in [*_PRELOADED.split(), *settings["preloaded"]]:
        __import__(module)

    syscall_filter, failures = _confine(settings)
    wire.send(control_fd, marshal.dumps(failures))
    gc.freeze()
    _serve(control, syscall_filter)


def _confine(settings: dict[str, Any]) -> tuple[syscalls.Filter | None, dict[str, str]]:
    """Returns the filter for programs, and why each mechanism that was tried in vain failed."""
    mechanisms, failures = settings["mechanisms"], {}
    readable, hidden = ([Path(path) for path in settings[key]] for key in ("readable", "hidden"))
    scratch = Path(settings["scratch"])
    syscall_filter = None
    if "seccomp" in mechanisms:
        try:
            syscall_filter = syscalls.compile_filter()
            _try_in_a_child(syscall_filter)
        except OSError as error:
            failures["seccomp"] = str(error)
    try:
        if "namespaces" in mechanisms:
            scratch = files.enter_namespaces(readable, hidden, scratch, Path(settings["root"]))
            # A read-only mount lets a program write to a FIFO that is made later. Landlock does not.
            with suppress(OSError):
                files.enter_landlock([Path("/")], [], scratch)
        elif "landlock" in mechanisms:
            files.enter_landlock(readable, hidden, scratch)
    except OSError as error:
        failures["namespaces" if "namespaces" in mechanisms else "landlock"] = str(error)
    libc.drop_privileges()
    os.chdir(scratch)
    os.environ.update(HOME=str(scratch), TMPDIR=str(scratch))
    for kind, wanted in (
        (resource.RLIMIT_AS, settings["memory_mb"] << 20),
        (resource.RLIMIT_FSIZE, settings["output_mb"] << 20),
        (resource.RLIMIT_NOFILE, _OPEN_FILES),
        (resource.RLIMIT_CORE, 0),
    ):
        limit = _at_most_hard_limit(kind, wanted)
        resource.setrlimit(kind, (limit, limit))
    # Contest solutions recurse deeply, and often raise this limit further themselves.
    stack = resource.RLIMIT_STACK
    resource.setrlimit(stack, (_at_most_hard_limit(stack, _STACK_MB << 20), resource.getrlimit(stack)[1]))
    return syscall_filter, failures


def _at_most_hard_limit(kind: int, wanted: int) -> int:
    hard = resource.getrlimit(kind)[1]
    return wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)


def _try_in_a_child(syscall_filter: syscalls.Filter) -> None:
    if (pid := os.fork()) == 0:
        try:
            libc.prctl(libc.PR_SET_NO_NEW_PRIVS, 1)
            syscall_filter.apply()
        except OSError:
            os._exit(1)
        os._exit(0)
    if os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 1:
        raise OSError("the kernel refuses seccomp filters")


def _serve(control: socket.socket, syscall_filter: syscalls.Filter | None) -> None:
    """A request is 0 with a link, to start a child, or a child's id, to end it."""
    spawner = os.getpid()
    while True:
        request, fds, _, _ = socket.recv_fds(control, 8, 1)
        if not request:
            # Our children die with us.
            return
        if pid := int.from_bytes(request):
            os.kill(pid, signal.SIGKILL)
            reply = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        else:
            if (reply := os.fork()) == 0:
                _run_child(control, spawner, syscall_filter, fds[0])
            os.close(fds[0])
        wire.send(control.fileno(), marshal.dumps(reply))


def _run_child(
    control: socket.socket, spawner: int, syscall_filter: syscalls.Filter | None, link: int
) -> NoReturn:
    status = 1
    try:
        control.close()
        # Kept open until the exit, so that its closing tells the worker that the exit status is settled.
        parent = socket.socket(fileno=link)
        libc.prctl(libc.PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() == spawner:
            if syscall_filter is not None:
                syscall_filter.apply()
            # Standard output is /dev/null already.
            os.dup2(1, 2)
            roles.play(parent)
            status = 0
    finally:
        os._exit(status)
