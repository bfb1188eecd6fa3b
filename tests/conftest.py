import gc
import logging
import os
import signal

import pytest
from hypothesis import settings

os.environ.update(
    MLFLOW_DISABLE_TELEMETRY="true",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",
    # The developer's own site file and tracking server stay out of the tests.
    RLX_SITE=os.devnull,
    XDG_CONFIG_HOME=os.devnull,
)
for name in ("MLFLOW_TRACKING_URI", "RLX_CONFIG_DIR"):
    os.environ.pop(name, None)

# A shell starts background commands with Ctrl-C ignored, which the commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# What `make quick` runs: tests that need no cluster, subprocess or whole run.
QUICK = [
    "tests/test_plan.py",
    "tests/test_tree.py",
    "tests/config/test_combinations.py",
    "tests/config/test_handwritten.py",
    "tests/data/test_pairs.py",
    "tests/data/test_tasks.py",
    "tests/models/test_full_attention.py",
    "tests/models/test_policy.py",
    "tests/rewards/test_maths.py",
    "tests/sampling/test_*.py",
    "tests/training/test_advantages.py",
    "tests/training/test_formulas.py",
    "tests/training/test_masking.py",
    "tests/training/test_objectives.py",
    "tests/training/test_plugins.py",
    "tests/training/test_tracerl.py",
    "tests/training/test_trial.py",
]


class Commands:
    """The `rlx` command in this process, which spares each call its imports."""

    def __init__(self, capsys):
        self.capsys = capsys

    def __call__(self, *words):
        """What it printed on standard output."""
        from rlx.cli.main import run_command

        self.capsys.readouterr()
        run_command([str(word) for word in words])
        return self.capsys.readouterr().out

    def refusal(self, *words):
        """All that a command printed which must have failed."""
        with pytest.raises(SystemExit) as ending:
            self(*words)
        assert ending.value.code == 1
        return "".join(self.capsys.readouterr())


@pytest.fixture
def cli(capsys, monkeypatch):
    # A command takes over the logger, and later tests' caplog needs it back.
    log = logging.getLogger("rlx")
    for name in ("handlers", "propagate"):
        monkeypatch.setattr(log, name, getattr(log, name))
    level = log.level
    yield Commands(capsys)
    log.setLevel(level)


def pytest_addoption(parser):
    parser.addoption(
        "--quick", action="store_true", help="only what needs no cluster, subprocess or whole run"
    )


def pytest_ignore_collect(collection_path, config):
    if config.getoption("quick") and collection_path.suffix == ".py":
        return not any(collection_path.match(pattern) for pattern in QUICK) or None
    return None


def pytest_collection_finish():
    # Every trainer that closes collects garbage, and would walk all the imported libraries each time.
    gc.freeze()
