"""Ranks that hang are stopped with their stacks, and ranks that are slow are left alone."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from rlx.config.convert import from_values
from rlx.launchers import ranks, supervisor
from rlx.launchers.hangs import patience_s
from rlx.launchers.ranks import Placement

PATIENCE_S = 1.2
WORKER = "rlx.stages.worker"
# Stands in for a stage, inside the worker's real connection and heartbeat.
RANK = """
import ctypes, hashlib, os, signal, subprocess, sys, threading, time, types
from rlx.processes import Child
from rlx.stages.heartbeat import start_heartbeat
from rlx.stages.worker import _connect_to_supervisor

_, tell, stacks = _connect_to_supervisor()
start_heartbeat(0.12, tell, stacks)
signal.alarm(60)

def blocked(): time.sleep(60)
def holds_the_lock():
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2): ctypes.PyDLL(None).pthread_mutex_lock(mutex)
def frozen(): os.kill(os.getpid(), signal.SIGSTOP)
def waits(): time.sleep(3.5)
def computes(): hashlib.pbkdf2_hmac("sha256", b"", b"", 2 * 10**8)
def spins_on_a_gpu():
    sys.modules["torch.cuda"] = types.SimpleNamespace(is_initialized=lambda: True)
    computes()
def computes_in_one_call():
    timer = threading.Timer(4, os._exit, [0]); timer.daemon = True; timer.start()
    computes()
def trickles():
    for _ in range(8): time.sleep(0.5)
def has_a_thread_trickle():
    thread = threading.Thread(target=trickles); thread.start(); thread.join()
def has_a_child_compute():
    subprocess.run(["timeout", "4", "sh", "-c", "while :; do :; done"])
def polls_an_idle_child():
    child = Child("it", ["sh", "-c", "sleep 60"], os.environ)
    while not child.receive(0.05): pass

globals()[sys.argv[1 + int(os.environ["RANK"])]]()
"""


class FakeLaunch:
    number = 1

    def __init__(self, path, **settings):
        launcher = {"hang_timeout_min": PATIENCE_S / 60}
        self.cfg = from_values({"launcher": launcher, "reward": {"deadline": 0.1}}, settings)
        self.path, self.run = path, self
        self.outcome, self.pending = lambda: None, list

    def log(self, job_id, rank):
        return f"{rank}.log"


@pytest.fixture
def supervise(tmp_path, monkeypatch):
    """Gives each rank a supervisor of its own, as Slurm does. Returns their outcomes."""

    def run(*behaviours, **settings):
        monkeypatch.setattr(
            ranks, "rank_command", lambda *_: [sys.executable, "-c", RANK, *behaviours, WORKER]
        )
        # Only a main thread may set signal handlers.
        monkeypatch.setattr(ranks, "WARNINGS", ())
        launch, size = FakeLaunch(tmp_path, **settings), len(behaviours)

        def one(rank):
            place = Placement([(rank, rank)], size, 1, ("127.0.0.1", 0), 1, 1, False)
            outcome = supervisor.supervise(launch, None, place, None, lambda stage: False)
            launch.outcome = (lambda: outcome) if outcome else launch.outcome
            return outcome

        with ThreadPoolExecutor(size) as pool:
            return list(pool.map(one, range(size)))

    return run


def test_ranks_that_all_stand_still_are_stopped_with_their_stacks(supervise, tmp_path):
    stuck = ("blocked", "blocked", "holds_the_lock", "spins_on_a_gpu", "polls_an_idle_child", "frozen")
    outcome, *_ = supervise(*stuck)
    for line in (
        "ranks 0, 1: blocked (",
        "rank 2: holds_the_lock (",
        "rank 3: computes (",
        "rank 5: it gave no",
    ):
        assert line in outcome.cause
    log = (tmp_path / outcome.log).read_text()
    assert all(f"in {name}\n" in log for name in stuck[:-1])


@pytest.mark.parametrize(
    "slow", ["computes_in_one_call", "trickles", "has_a_thread_trickle", "has_a_child_compute"]
)
def test_a_slow_rank_is_left_alone_and_so_is_one_that_waits_for_it(supervise, slow):
    assert supervise(slow, "waits") == [None, None]


def test_a_lane_that_hangs_is_stopped_though_the_other_is_awake(supervise):
    outcome, _ = supervise("blocked", "trickles", rollout={"staleness": 1})
    assert "rank 0: blocked" in outcome.cause and "rank 1" not in outcome.cause


def test_a_wait_with_a_deadline_of_its_own_is_not_cut_short():
    assert patience_s(from_values({})) == 1800
    assert patience_s(from_values({"reward": {"deadline": 3600}})) == 7200
    assert patience_s(from_values({"launcher": {"hang_timeout_min": None}})) is None
