"""Runs one program's tests in the sandbox, and enforces the limits that the kernel does not."""

import marshal
import select
import signal
import socket
import tempfile
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, suppress
from types import CodeType
from typing import NamedTuple

from rlx.rewards import wire
from rlx.rewards.code.outputs import OutputRule, read_verdict
from rlx.rewards.code.suite import Suite
from rlx.rewards.sandbox import scratch
from rlx.rewards.sandbox.roles import STARTED
from rlx.rewards.sandbox.sandbox import ConfinedProcess, Sandbox
from rlx.rewards.stopwatch import TICK, Stopwatch, has_ended
from rlx.trajectory import Verdict


class Result(NamedTuple):
    verdict: Verdict
    error: str | None = None


class Killed(Exception):
    """By someone else: the OOM killer, or pre-emption. That says nothing about the program."""


class PastDeadline(Exception):
    pass


class _OverLimit(Exception):
    def __init__(self, verdict: Verdict, error: str) -> None:
        self.result = Result(verdict, error)


class ProgramRun:
    """One pass over one program's tests. On a repeat, being killed is the program's own failure."""

    def __init__(self, sandbox: Sandbox, test_seconds: float, deadline: float, *, repeat: bool) -> None:
        self._sandbox, self._test_seconds, self._deadline, self._repeat = (
            sandbox,
            test_seconds,
            deadline,
            repeat,
        )
        self._max_bytes = sandbox.cfg.output_mb << 20
        self._watch = Stopwatch()
        self._earlier_seconds = self._test_started = 0.0

    def function_tests(self, program: Sequence[CodeType], suite: Suite) -> Generator[Result, None, None]:
        done = 0
        while done < len(suite.tests):
            # A test that ends the program costs only that test: the next starts a new process.
            try:
                for result in self._tests_in_one_process(program, suite, done):
                    done += 1
                    yield result
            finally:
                scratch.empty(self._sandbox.scratch)

    def stdio_test(self, program: Sequence[CodeType], given: str, expected: str, rule: OutputRule) -> Result:
        stdin, wanted = given.replace("\r\n", "\n").encode(), expected.encode()
        printed = self._run_script(program, stdin)
        if isinstance(printed, Result):
            return printed
        if self._is_accepted(rule, stdin, wanted, printed) if rule.checker else rule.matches(printed, wanted):
            return Result("passed")
        return Result("wrong", f"printed {printed[:200].decode(errors='replace')!r}")

    def _is_accepted(self, rule: OutputRule, given: bytes, expected: bytes, printed: bytes) -> bool:
        """A checker may well crash on nonsense. It is at fault if it fails on the expected output too."""
        said = self._run_script(rule.checker, marshal.dumps((given, expected, printed)))
        if isinstance(said, bytes) and (verdict := read_verdict(said)) is not None:
            return verdict
        said = self._run_script(rule.checker, marshal.dumps((given, expected, expected)))
        if isinstance(said, bytes) and read_verdict(said):
            return False
        why = (
            said.error
            if isinstance(said, Result)
            else f"it said {said.strip()[-100:].decode(errors='replace')!r}"
        )
        raise RuntimeError(f"the checker must give true, 1 or 100 for the expected output, but {why}")

    def _run_script(self, program: Sequence[CodeType], given: bytes) -> bytes | Result:
        """What it printed, or how it failed."""
        printed, failure = self.script(program, given)
        return failure or printed

    def script(self, program: Sequence[CodeType], given: bytes) -> tuple[bytes, Result | None]:
        """What it printed with `given` as its input, and how it failed, if it did."""
        # Files never fill up as pipes do, and the sandbox limits their size.
        with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as stdout:
            stdin.write(given)
            stdin.seek(0)
            try:
                with self._sandbox.child("script", (program,), stdin.fileno(), stdout.fileno()) as script:
                    self._start_watching(script)
                    error = self._await_end(script)
                    failure = Result("error", error) if error else None
            except _OverLimit as over:
                failure = over.result
            finally:
                scratch.empty(self._sandbox.scratch)
            stdout.seek(0)
            return stdout.read(), failure

    def _tests_in_one_process(self, code: Sequence[CodeType], suite: Suite, first: int) -> Iterator[Result]:
        tests = [(test.preparation, test.body) for test in suite.tests]
        with ExitStack() as children:
            one_end, other_end = socket.socketpair()
            with one_end, other_end:
                job = ([*suite.imports, *code], self._max_bytes)
                program = children.enter_context(self._sandbox.child("functions", job, one_end.fileno()))
                checks = (suite.given, suite.subjects, tests, first, self._max_bytes)
                checker = children.enter_context(self._sandbox.child("checker", checks, other_end.fileno()))
            self._start_watching(program, checker)
            loading, is_last = self._next_report(program, checker, suite)
            if is_last:
                yield from [loading] * (len(tests) - first)
            while not is_last:
                result, is_last = self._next_report(program, checker, suite)
                yield result

    def _next_report(
        self, program: ConfinedProcess, checker: ConfinedProcess, suite: Suite
    ) -> tuple[Result, bool]:
        """A result, and whether it is the last from these two processes."""
        self._test_started = self._watch.seconds
        try:
            self._await_readable(checker.link)
            try:
                verdict, error, is_last, unchanged = marshal.loads(wire.receive(checker.link.fileno()))
            except EOFError:
                code = self._exit_code(checker)
                raise RuntimeError(f"the tests' own process {_ending(code)}") from None
            if verdict is None:
                return Result("error", self._await_end(program) or "the program exited early"), True
        except _OverLimit as over:
            return over.result, True
        if verdict == "grader_error":
            raise RuntimeError(error)
        checker.reusable = is_last and unchanged and suite.leaves_no_trace
        return Result(verdict, error), is_last

    def _await_end(self, program: ConfinedProcess) -> str | None:
        """What went wrong, unless it exited with status 0."""
        said = b""
        with suppress(ConnectionResetError):
            while self._await_readable(program.link) and (chunk := program.link.recv(4096)):
                said = (said + chunk)[:4096]
        code = self._exit_code(program)
        if not said.startswith(STARTED):
            raise RuntimeError(f"the sandbox's process {_ending(code)} before the program began")
        if code == 0:
            return None
        return said.removeprefix(STARTED).decode(errors="replace") or f"the program {_ending(code)}"

    def _exit_code(self, child: ConfinedProcess) -> int:
        # Wait until it has truly ended, so that our own SIGKILL is not taken for someone else's.
        while not has_ended(child.pid):
            self._enforce_limits()
            time.sleep(0.0005)
        code = self._sandbox.end(child)
        if code in (-signal.SIGKILL, -signal.SIGTERM) and not self._repeat:
            raise Killed
        return code

    def _await_readable(self, link: socket.socket) -> bool:
        poller = select.poll()
        poller.register(link, select.POLLIN)
        while True:
            ready = poller.poll(TICK * 1000)
            self._enforce_limits()
            if ready:
                return True

    def _start_watching(self, *children: ConfinedProcess) -> None:
        self._earlier_seconds += self._watch.seconds
        self._watch, self._test_started = Stopwatch(*(child.pid for child in children)), 0.0

    def _enforce_limits(self) -> None:
        if not self._watch.update():
            return
        cfg = self._sandbox.cfg
        if self._earlier_seconds + self._watch.seconds > self._deadline:
            raise PastDeadline
        if self._watch.seconds - self._test_started > self._test_seconds:
            raise _OverLimit("timeout", f"took more than {self._test_seconds:g} s")
        if self._watch.most_threads > cfg.threads:
            raise _OverLimit("error", f"started more than {cfg.threads} threads")
        if scratch.is_overfull(self._sandbox.scratch, self._max_bytes):
            raise _OverLimit("error", f"wrote more than {cfg.output_mb} MB or {scratch.MAX_ENTRIES} files")


def _ending(code: int) -> str:
    return (
        f"was ended by signal {-code} ({signal.strsignal(-code)})"
        if code < 0
        else f"exited with status {code}"
    )
