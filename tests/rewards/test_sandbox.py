"""The guards, tried against files, listeners and processes that each test sets up."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest
from rewards.helpers import grade_with, per_test, program

from rlx.errors import RlxError
from rlx.rewards.code.grading import grade_code
from rlx.rewards.config import RewardConfig, SandboxConfig
from rlx.rewards.sandbox.sandbox import Sandbox

SMALL = {"memory_mb": 256, "output_mb": 1, "threads": 4, "test_seconds": 5}


@pytest.fixture(params=["namespaces", "landlock"])
def run(request, tmp_path, monkeypatch):
    """Gives the error of running some statements in a sandbox, or None. Only `library` is readable."""
    library, hidden = tmp_path / "library", tmp_path / "library" / "runs"
    hidden.mkdir(parents=True)
    for folder in (tmp_path, library, hidden):
        (folder / "file").write_text("kept")
    (library / "deep").mkdir()
    os.mkfifo(library / "deep" / "fifo")
    monkeypatch.setenv("API_TOKEN", "secret")
    cfg = RewardConfig(sandbox=SandboxConfig(**SMALL, readable=[str(library)], allow_unisolated=True))
    sandbox = Sandbox(cfg.sandbox, tmp_path / "sandbox", [hidden], ["seccomp", request.param])

    def run(statements):
        code = f"import os, socket, time\n{statements}\nf = int"
        graded = grade_code(program(code, asserts=["assert f() == 0"]), cfg, sandbox, by_level=False)
        return per_test(graded, "error")[0]

    with ExitStack() as stack:
        stack.callback(sandbox.close)
        if len(sandbox.describe()) > 1:
            pytest.skip(f"this kernel offers no {request.param}")
        yield run


def test_only_readable_folders_can_be_read(run, tmp_path):
    assert run(f"assert open('{tmp_path}/library/file').read() == 'kept'") is None
    for path in (tmp_path / "file", tmp_path / "library/runs/file", tmp_path / "library/../file", __file__):
        assert run(f"open('{path}')").startswith(("FileNotFoundError", "PermissionError"))
    assert run(f"open('/proc/{os.getpid()}/environ')") is not None
    assert run("assert 'API_TOKEN' not in os.environ") is None


def test_installed_benchmark_answers_cannot_be_read(run):
    package = pytest.importorskip("human_eval.data")
    assert run(f"open({package.__file__!r})").startswith(("FileNotFoundError", "PermissionError"))


@pytest.mark.parametrize(
    "change",
    [
        "open(path, 'a').write('more')",
        "open(path + '.new', 'w')",
        "os.remove(path)",
        "os.rename(path, 'moved')",
        "os.link(path, 'linked')",
        "os.truncate(path, 0)",
        "os.open(path, os.O_RDONLY | os.O_TRUNC)",
        "os.chmod(path, 0)",
        "os.utime(path, (0, 0))",
    ],
)
def test_nothing_outside_the_scratch_folder_can_be_changed(run, tmp_path, change):
    for path in (tmp_path / "file", tmp_path / "library/file"):
        before = path.stat()
        assert "[Errno" in run(f"path = '{path}'\n{change}")
        assert path.stat() == before
        assert not path.with_suffix(".new").exists()


def test_a_fifo_in_a_readable_folder_cannot_be_reached(run, tmp_path):
    path = tmp_path / "library/deep/fifo"
    with open(os.open(path, os.O_RDWR | os.O_NONBLOCK), "r+b", buffering=0) as fifo:  # noqa: PTH123
        fifo.write(b"ours")
        run(f"os.read(os.open('{path}', os.O_RDONLY | os.O_NONBLOCK), 4)")
        run(f"os.write(os.open('{path}', os.O_WRONLY), b'theirs')")
        assert fifo.read(100) == b"ours"
    with pytest.raises(RlxError, match="no folder or plain file"):
        Sandbox(SandboxConfig(readable=[str(path)]), tmp_path / "other", [])


@pytest.mark.parametrize("run", ["landlock"], indirect=True)
def test_with_landlock_a_fifo_that_is_made_later_cannot_be_written(run, tmp_path):
    path = tmp_path / "library/later"
    cfg = RewardConfig(sandbox=SandboxConfig(readable=[str(path.parent)]))
    writer = program(f"import os\nf = lambda: os.open('{path}', os.O_RDWR)", asserts=["assert f()"])
    with closing(Sandbox(cfg.sandbox, tmp_path / "other", [])) as sandbox:
        os.mkfifo(path)
        assert "PermissionError" in per_test(grade_code(writer, cfg, sandbox, by_level=False), "error")[0]
    assert "PermissionError" in run(f"os.open('{path}', os.O_RDWR)")


def test_the_scratch_folder_is_writable_and_starts_empty(run):
    litter = "assert not os.listdir()\nopen('a', 'w').write('x')\nos.mkdir('b', 0)\nos.makedirs('c/' * 50)"
    assert [run(litter), run(litter)] == [None, None]


def test_no_listener_can_be_reached(run, tmp_path):
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as unix,
    ):
        unix.bind(f"\0rlx-test-{os.getpid()}")
        assert "[Errno" in run(f"socket.socket().connect({tcp.getsockname()})")
        assert "[Errno" in run(f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {tcp.getsockname()})")
        for kind in ("SOCK_DGRAM", "SOCK_STREAM"):
            assert "[Errno" in run(
                f"socket.socketpair(type=socket.{kind})[0].sendto(b'x', {unix.getsockname()})"
            )
        for listener, receive in ((tcp, tcp.accept), (unix, lambda: unix.recv(1))):
            listener.setblocking(False)
            with pytest.raises(BlockingIOError):
                receive()


def test_no_process_can_be_started_or_signalled(run):
    assert "[Errno" in run("if os.fork() == 0: os._exit(0)")
    assert "[Errno" in run("import subprocess, sys\nsubprocess.run([sys.executable, '-c', ''])")
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as bystander:
        assert "[Errno" in run(f"os.kill({bystander.pid}, 9)")
        assert "[Errno" in run(f"import fcntl\nfcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, {bystander.pid})")
        assert "[Errno" in run(
            f"import resource\nresource.prlimit({bystander.pid}, resource.RLIMIT_CPU, (0, 0))"
        )
        bystander.communicate(b"\n")
    assert bystander.returncode == 0


@pytest.mark.parametrize(
    ("excess", "error"),
    [
        ("bytearray(300 << 20)", "MemoryError"),
        ("import resource\nresource.setrlimit(resource.RLIMIT_AS, (-1, -1))", "ValueError"),
        ("open('big', 'wb').write(bytes(2 << 20))", "File too large"),
        ("for n in 'abc': open(n, 'wb').write(bytes(1 << 19))\ntime.sleep(60)", "wrote more than 1 MB"),
        (
            "import threading\nthreading.stack_size(1 << 18)\n"
            "for _ in range(6): threading.Thread(target=time.sleep, args=[60]).start()\ntime.sleep(60)",
            "more than 4 threads",
        ),
    ],
)
def test_limits_hold(run, excess, error):
    assert error in run(excess)


def test_output_is_limited():
    returns = program("f = lambda: 'x' * (2 << 20)", asserts=["assert f()"])
    prints = program("print('x' * (2 << 20))", inputs=[""], outputs=["x" * (2 << 20)])
    grades = grade_with(RewardConfig(sandbox=SandboxConfig(**SMALL)), returns, prints)
    assert [grade.verdict for grade in grades] == ["error", "error"]


@pytest.mark.parametrize(
    "stall",
    ["while True: pass", "import time\ntime.sleep(600)", "import os\nos.closerange(3, 64)\nwhile 1: 0"],
)
def test_a_stalling_program_times_out(stall):
    forms = [{"asserts": ["assert f()", "assert f()"]}, {"inputs": ["", ""], "outputs": ["", ""]}]
    grades = grade_with(
        RewardConfig(), *(program(f"```python\n{stall}\n```", **form, time_limit=0.3) for form in forms)
    )
    for grade in grades:
        assert (grade.verdict, grade.reward, per_test(grade)) == ("timeout", 0, ["timeout", "not_run"])


def test_the_deadline_covers_all_tests_and_takes_away_partial_credit():
    slow = program("import time\nf = time.sleep", asserts=["assert not f(0.3)"] * 20)
    (grade,) = grade_with(RewardConfig(deadline=1, partial_credit=True), slow)
    assert (grade.verdict, grade.reward) == ("timeout", 0)


def test_waiting_for_a_cpu_does_not_count():
    usual = os.sched_getaffinity(0)
    code = "import time\ndef f():\n    while time.process_time() < 0.4: pass\n    return 1"
    with ExitStack() as stack:
        os.sched_setaffinity(0, {min(usual)})
        stack.callback(os.sched_setaffinity, 0, usual)
        # Six programs share one CPU, so each takes over twice its limit by the clock.
        grades = grade_with(RewardConfig(deadline=1), *[program(code, asserts=["assert f()"])] * 6, workers=6)
    assert [grade.verdict for grade in grades] == ["passed"] * 6


@pytest.mark.parametrize(
    ("mechanisms", "gap"), [(["seccomp"], "your files"), (["namespaces"], "the network")]
)
def test_missing_isolation_needs_the_opt_in(tmp_path, mechanisms, gap):
    with pytest.raises(RlxError, match=f"{gap}.*reward.sandbox.allow_unisolated=true"):
        Sandbox(SandboxConfig(), tmp_path / "refused", [], mechanisms)
    cfg = RewardConfig(sandbox=SandboxConfig(allow_unisolated=True))
    sandbox = Sandbox(cfg.sandbox, tmp_path / "allowed", [], mechanisms)
    try:
        assert gap in sandbox.describe()[1]
        right = program("f = int", asserts=["assert f() == 0"])
        assert grade_code(right, cfg, sandbox, by_level=False).correct
    finally:
        sandbox.close()
