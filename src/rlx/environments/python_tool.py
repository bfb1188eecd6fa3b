"""The `python` tool: the model's programs, in the sandbox that grades code."""

from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

from rlx.rewards.code.running import Killed, PastDeadline, ProgramRun, Result
from rlx.rewards.config import SandboxConfig
from rlx.rewards.sandbox.sandbox import Sandbox, SandboxLost

# Runs in the sandbox, parsing included. As in a notebook, a last expression is shown.
_RUN = """
import ast, sys
try:
    tree, names = ast.parse(sys.stdin.read(), "program.py"), {"__name__": "__main__"}
    last = [tree.body.pop()] if tree.body and isinstance(tree.body[-1], ast.Expr) else []
    exec(compile(tree, "program.py", "exec"), names)
    exec(compile(ast.Interactive(last), "program.py", "single"), names)
finally:
    sys.stdout.flush()
"""
_PROGRAM = (compile(_RUN, "tool.py", "exec"),)


@dataclass(frozen=True)
class PythonSetup:
    cfg: SandboxConfig
    # Holds each process's sandbox. The pool removes it.
    folder: Path
    hidden: list[Path]


class ProgramFailed(Exception):
    """With what the model should read."""


class PythonTool:
    def __init__(self, setup: PythonSetup) -> None:
        self._setup = setup
        self._sandbox: Sandbox | None = None

    def start_sandbox(self) -> None:
        """In an episode's process, which keeps it for later episodes."""
        if self._sandbox is None:
            setup = self._setup
            self._sandbox = Sandbox(setup.cfg, Path(mkdtemp(dir=setup.folder), "sandbox"), setup.hidden)

    def start_clock(self) -> None:
        """A reply's programs share one time limit, so that many endless ones cannot pass the step's."""
        assert self._sandbox
        seconds = self._setup.cfg.test_seconds
        self._run = ProgramRun(self._sandbox, seconds, seconds, repeat=False)

    def python(self, code: str) -> str:
        """Runs a Python program, and returns what it prints. Nothing is kept between calls.

        Args:
            code: The whole program.
        """
        try:
            printed, failure = self._run.script(_PROGRAM, code.encode(errors="replace"))
        except PastDeadline:
            printed, failure = b"", Result("timeout", f"took more than {self._setup.cfg.test_seconds:g} s")
        except Killed:
            raise RuntimeError("the program was killed from outside, perhaps for want of memory") from None
        except SandboxLost:
            # This episode fails, and the next starts another.
            self._sandbox = None
            raise
        text = printed.decode(errors="replace").rstrip("\n")
        if failure:
            error = f"Error: the program {failure.error}." if failure.verdict == "timeout" else failure.error
            raise ProgramFailed(f"{text}\n{error}".lstrip("\n"))
        return text or "The program printed nothing."
