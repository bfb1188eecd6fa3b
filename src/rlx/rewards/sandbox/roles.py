"""What a confined child can be: a program's functions, a stdin/stdout script, or the checker."""

import atexit
import builtins
import gc
import marshal
import operator
import os
import random
import socket
import sys
from collections.abc import Sequence
from types import CodeType, ModuleType
from typing import Any

from rlx.rewards import wire
from rlx.rewards.sandbox import checker
from rlx.rewards.sandbox.channel import Channel, Operations, describe

# Sent before any untrusted code runs. A child that ends without it is the sandbox's fault.
STARTED = b"+"


def play(parent: socket.socket) -> None:
    """A checker may be given one job after another. A program has a process to itself."""
    link = parent.fileno()
    while True:
        _, fds, _, _ = socket.recv_fds(parent, 1, 2)
        role, job = marshal.loads(wire.receive(link))
        random.seed(0)
        if role != "checker":
            break
        checker.run(link, fds[0], *job)
        os.close(fds[0])
    os.write(link, STARTED)
    if role == "functions":
        _serve_functions(fds[0], *job)
    else:
        _run_script(link, fds[0], fds[1], *job)


def _serve_functions(fd: int, program: Sequence[CodeType], max_bytes: int) -> None:
    # Not __main__, so that a demonstration under the usual guard stays out of it.
    namespace = _new_module("program")

    def load() -> None:
        for piece in program:
            exec(piece, namespace)

    def look_up(name: str) -> object:
        if name not in namespace:
            raise NameError(f"name {name!r} is not defined")
        return namespace[name]

    operations: Operations = {
        **checker.SAFE_OPERATIONS,
        "load": load,
        "look_up": look_up,
        "getattr": getattr,
        "setattr": setattr,
        "getitem": operator.getitem,
        "setitem": operator.setitem,
        "instancecheck": lambda kind, value: isinstance(value, kind),
        "fields": _fields,
    }
    Channel(fd, operations, max_bytes, trusted=False).serve()


def _fields(value: object) -> tuple[object, ...]:
    """Its class and fields, if that class compares by more than identity."""
    kind = type(value)
    if kind.__eq__ is object.__eq__:
        return ()
    slots = [(name, getattr(value, name, None)) for name in getattr(kind, "__slots__", ())]
    return kind, *slots, *sorted(getattr(value, "__dict__", {}).items())


def _run_script(link: int, stdin: int, stdout: int, program: Sequence[CodeType]) -> None:
    os.dup2(stdin, 0)
    os.dup2(stdout, 1)
    _provide_standard_streams()
    namespace, streams = _new_module("__main__"), [sys.stdout]
    try:
        try:
            for piece in program:
                exec(piece, namespace)
        except SystemExit as request:
            if request.code not in (None, 0):
                raise
        # What the interpreter does on its way out, which takes too long to let it.
        if "threading" in sys.modules:
            sys.modules["threading"]._shutdown()
        atexit._run_exitfuncs()
        for stream in [sys.stdout, *streams]:
            if not getattr(stream, "closed", False):
                stream.flush()
        namespace.clear()
        gc.collect()
    except BaseException as error:
        os.write(link, describe(error).encode(errors="replace"))
        raise


def _provide_standard_streams() -> None:
    """There is no /proc for /dev/stdin to point into."""
    real_open, streams = builtins.open, {"/dev/stdin": 0, "/dev/stdout": 1, "/dev/stderr": 2}

    def open_file(file: Any, *arguments: Any, **keywords: Any) -> Any:
        is_stream = isinstance(file, str) and file in streams
        return real_open(os.dup(streams[file]) if is_stream else file, *arguments, **keywords)

    builtins.open = open_file


def _new_module(name: str) -> dict[str, Any]:
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = "program.py"
    return vars(module)
