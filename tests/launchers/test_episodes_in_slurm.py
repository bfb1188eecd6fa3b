"""Episodes in an allocation, with a real kill."""

import os
import signal

import pytest
from cluster import completes, ended
from harness import MINIMAL, launch, processes_in, rlx, setting, until, workers_in
from inprocess import trajectories, walk_through
from needs import ROOT

from rlx.config.compose import compose
from rlx.runs.directory import Run
from rlx.runs.launch import Launch


def test_a_run_that_is_killed_in_mid_episode_leaves_no_process_and_resumes_alike(slurm, runs, tmp_path):
    game = [*MINIMAL, "environment=python", "environment.deadline=900", "decoding.max_new_tokens=4"]
    game += [setting("environment.factory", f"{ROOT}/tests/environments/games.py:Held")]
    game += [setting("+environment.options.hold", tmp_path / "hold"), "rollout.tasks=2"]
    (tmp_path / "hold").touch()
    launch(runs, *game, "name=killed", "launcher=allocation")
    until((tmp_path / "held").exists, "an episode's second step")
    run = runs / "killed"
    assert any("rlx.environments.host" in command for command in processes_in(run).values())
    os.kill(max(workers_in(run)), signal.SIGKILL)
    assert ended(run)["state"] == "failed"
    until(lambda: not processes_in(run), "the environments' processes to end", patience=60)
    (tmp_path / "hold").unlink()
    rlx("resume", run)
    completes(run)

    whole = walk_through(compose([*game, "launcher=local"]), tmp_path / "undisturbed")
    resumed, expected = (trajectories(each, 1, "grade") for each in (Launch.latest(Run.open(run)), whole))
    assert {item.turn for item in resumed} == {0, 1, 2}
    for own, other in zip(resumed, expected, strict=True):
        assert (own.prompt_ids, own.completion.tokens) == (other.prompt_ids, other.completion.tokens)
        assert own.grade == other.grade
        assert own.completion.logprobs == pytest.approx(other.completion.logprobs, abs=1e-4)
