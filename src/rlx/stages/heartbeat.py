"""Tells a rank's supervisor whether Python code is still running in it, and if not, where it stands."""

import _thread
import faulthandler
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TextIO

import psutil

from rlx.config.launcher import LauncherConfig
from rlx.processes import Child

# Never really sent, so it interrupts no system call.
_PROBE = signal.SIGRTMAX
# Has the rank write its stack, even while native code keeps the interpreter's lock. Other programs ignore it.
SHOW_STACK = signal.SIGWINCH


def beat_interval_s(cfg: LauncherConfig) -> float:
    return min(10, 60 * (cfg.hang_timeout_min or 30) / 10)


def start_heartbeat(interval_s: float, tell: Callable[..., None], stacks: TextIO) -> None:
    """Call from the main thread. The count `beats` rises for as long as the rank gets anywhere."""
    unanswered: dict[int, Any] = {}
    # Python runs a handler as soon as the main thread runs any code. This one is built in, so that
    # torch.compile has no frame of ours to trace.
    signal.signal(_PROBE, unanswered.pop)
    faulthandler.register(SHOW_STACK, stacks)

    def watch() -> None:
        beats, counts = 0, (_wakes(), Child.messages)
        while True:
            unanswered[_PROBE] = True
            _thread.interrupt_main(_PROBE)
            time.sleep(interval_s)
            before, counts = counts, (_wakes(), Child.messages)
            moved = counts != before or not (unanswered or _polls_child())
            beats += moved
            tell(beats=beats, on_gpu=_uses_gpu())
            if not moved:
                faulthandler.dump_traceback(stacks)

    tell(beats=0)
    threading.Thread(target=watch, daemon=True).start()


def _wakes() -> dict[int, int]:
    """How often each thread that works for the main one has run. Daemons like tqdm's wake for nothing."""
    found = {}
    for thread in threading.enumerate():
        if thread.native_id and not thread.daemon and thread is not threading.main_thread():
            with suppress(psutil.Error):
                found[thread.native_id] = sum(psutil.Process(thread.native_id).num_ctx_switches())
    return found


def _polls_child() -> bool:
    """Asking again and again for an answer is no progress. Whether the child works is seen from outside."""
    frames = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
    return any(frame.f_code is Child.receive.__code__ for frame, _ in frames)


def _uses_gpu() -> bool:
    # Another thread may be halfway through importing it.
    return bool(getattr(sys.modules.get("torch.cuda"), "is_initialized", bool)())
