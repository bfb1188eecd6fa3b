"""Against a real OpenEnv server, which .ci/install-openenv installs."""

import os
import socket
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
import requests
from harness import MINIMAL, setting
from inprocess import metric, trajectories, walk_through
from needs import need

from rlx import RlxError, Step
from rlx.config.compose import compose
from rlx.environments.config import EnvironmentConfig
from rlx.environments.factory import load_factory

pytestmark = pytest.mark.xdist_group("environments")


@pytest.fixture(scope="module")
def server():
    python = Path(os.environ.get("RLX_TEST_OPENENV", "~/.cache/rlx/openenv/bin/python")).expanduser()
    need(python.exists(), "needs OpenEnv: run .ci/install-openenv")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        command = [python, "-P", Path(__file__).with_name("openenv_server.py"), str(listener.fileno())]
        variables = os.environ | {"GRADIO_ANALYTICS_ENABLED": "False"}
        process = subprocess.Popen(command, pass_fds=[listener.fileno()], env=variables)
    try:
        # It waits in the listener's queue until the server is up.
        requests.get(f"{url}/say/health", timeout=300).raise_for_status()
        yield url
    finally:
        process.kill()
        process.wait()


def game(url, **settings):
    return closing(load_factory(EnvironmentConfig(name="openenv", url=url, **settings), {})())


def test_a_reply_is_the_text_of_an_action(server):
    with game(f"{server}/say/", options={"turns": 2}, reset_columns=["level"]) as played:
        assert played.reset({"level": "hard", "turns": 9}, 5) == "Level hard, seed 5."
        assert played.step("<think>Hm.</think> four") == Step("1 left", 4, metrics={"invalid_actions": 0})
        assert played.step("") == Step("0 left", 0, done=True, metrics={"invalid_actions": 0})


def test_a_reply_that_makes_no_action_is_told_so_and_counted(server):
    with game(f"{server}/move") as played:
        played.reset({}, 0)
        for reply, told in {"Left!": "JSON", '{"steps": "far"}': "steps: ", '{"x": 1}': "required"}.items():
            step = played.step(reply)
            assert told in step.observation and step.metrics == {"invalid_actions": 1} and not step.done
        assert played.step('```json\n{"steps": 3}\n```') == Step("1 left", 3, metrics={"invalid_actions": 0})


@pytest.mark.parametrize(
    ("reply", "cause"), [("crash", "the disk is full"), ("misbuild", "VALIDATION_ERROR")]
)
def test_the_servers_own_fault_is_a_failure(server, reply, cause):
    with game(f"{server}/say") as played, pytest.raises(RlxError, match=cause):
        played.reset({}, 0)
        played.step(reply)


def test_a_full_server_says_what_to_change_and_has_room_as_soon_as_an_episode_ends(server):
    for _ in range(3):
        with game(f"{server}/small") as first, game(f"{server}/small") as second:
            first.reset({}, 0)
            with pytest.raises(RlxError, match=r"CAPACITY_REACHED.*rollout\.concurrency"):
                second.reset({}, 0)


def test_wrong_settings_are_refused(server):
    with pytest.raises(RlxError, match="No OpenEnv server answers"):
        game(f"{server}/nothing")
    with pytest.raises(RlxError, match="Its fields are message"):
        game(f"{server}/say", action_field="text")
    with pytest.raises(RlxError, match="without a password") as refusal:
        EnvironmentConfig(name="openenv", url=server.replace("//", "//me:hunter2@")).check("environment")
    assert "hunter2" not in str(refusal.value)


def test_a_run_trains_on_the_servers_rewards(server, tmp_path):
    settings = [*MINIMAL, "launcher=local", "launcher.filesystem_wait_s=0", "rollout.concurrency=8"]
    settings += ["environment=openenv", setting("environment.url", f"{server}/say"), "rollout.tasks=3"]
    launch = walk_through(compose([*settings, "decoding.max_new_tokens=4"]), tmp_path)
    turns = trajectories(launch, 1, "grade")
    assert [item.grade.reward for item in turns] == [len(item.text.strip().encode()) for item in turns]
    assert metric(launch, "train/ending/done") == [12] and metric(launch, "train/grad_norm")[0] > 0
