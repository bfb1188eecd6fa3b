import json
import time

import pytest
from fabricate import advance, new_launch

from rlx.launchers.preflight import Request
from rlx.launchers.start import create_runs
from rlx.reporting.pace import expected_finish
from rlx.runs.directory import Run
from rlx.runs.launch import Launch, Outcome
from rlx.runs.manifest import MANIFEST, read_json
from rlx.runs.publish import discard, write_json


def end(launch, *outcome):
    launch.decide(Outcome(*outcome))
    launch.closed.touch()


def test_no_run_means_all_in_runs_dir(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "There are no runs in" in cli.refusal("status")
    advance(new_launch(tmp_path / "runs/going", label="seed=1", epochs=3), 1, accuracy={1: 0.25})
    end(new_launch(tmp_path / "runs/broken", epochs=3), "failed", "\x1b[2J")
    _, going, broken, advice = (line.split() for line in cli("status").splitlines())
    assert going == ["going", "running", "1/3", "25.0%", "sample", "of", "epoch", "2", "seed=1"]
    assert (broken, advice[-1]) == (["broken", "failed", "0/3"], "runs/broken")
    assert cli("status", "runs/broken").startswith(r"broken: failed: \x1b[2J")
    listed = json.loads(cli("status", "--json"))
    assert listed[0] == {"run": str(tmp_path / "runs/going")} | json.loads(
        cli("status", "runs/going", "--json")
    )


@pytest.mark.parametrize(
    ("lanes", "expected"), [(True, {("train", 1), ("sample", 2)}), (False, {("sample", 2)})]
)
def test_two_lanes_run_two_stages_unless_one_waits_for_the_other(cli, tmp_path, lanes, expected):
    first = new_launch(tmp_path / "run", epochs=4, rollout={"staleness": 1}, eval={"tasks": 0})
    launch = Launch.claim(first.run, first, first.cfg, launcher="local", lanes=lanes)

    def running():
        stages = json.loads(cli("status", launch.run.path, "--json"))["stages"]
        return {(each["name"], each["epoch"]) for each in stages if each["state"] == "running"}

    assert running() == {("prepare", 0)}
    advance(launch, 1, skip=lambda unit: unit.stage.name == "train")
    assert running() == expected
    advance(launch, 2, skip=lambda unit: unit.stage.name == "train")
    assert running() == {("train", 1)}


def test_the_finish_follows_from_this_launchs_pace(cli, tmp_path):
    launch = new_launch(tmp_path / "run", epochs=10)
    advance(launch, 3)
    start = launch.record["started"]

    def trained_at(*times):
        for stage, at in zip(launch.graph.named("train"), times, strict=False):
            file = launch.run.output(*stage.units) / MANIFEST
            write_json(file, read_json(file) | {"published": start + at})

    trained_at(-9000, -8000, 100)
    assert expected_finish(launch) is None
    trained_at(-9000, 100, 700)
    assert expected_finish(launch) == pytest.approx(start + 700 + 7 * 600, abs=1e-3)
    assert "expected to finish in 82 min, at " in cli("status", launch.run.path)


@pytest.mark.parametrize("state", ["completed", "failed"])
def test_watching_through_a_pipe_gives_a_plain_line_for_each_change(cli, tmp_path, monkeypatch, state):
    launch = new_launch(tmp_path / "run", epochs=1)
    events = iter([lambda: None, lambda: advance(launch, 0), lambda: None, lambda: end(launch, state)])
    monkeypatch.setattr(time, "sleep", lambda seconds: next(events)())
    shown = (cli if state == "completed" else cli.refusal)("status", launch.run.path, "--watch")
    assert [line[9:] for line in shown.splitlines()[:3]] == [
        *("run: running; prepare", "run: running; sample of epoch 1", f"run: {state}")
    ]
    assert "\x1b" not in shown and "\r" not in shown


def test_a_run_that_its_sweep_never_reached_is_pending_again_when_the_sweep_is_repeated(cli, tmp_path):
    launch = new_launch(tmp_path / "run", tracking={"uri": "http://127.0.0.1:1"})
    run, cfg = launch.run, launch.cfg
    discard(launch.path)
    write_json(
        run.path / "run.json", run.record | {"creator": run.record["creator"] | {"started": "earlier"}}
    )
    assert cli("status", run.path) == "run: cancelled: its sweep stopped before launching it\n"
    create_runs([Request(cfg, Run(run.path), "local", run.pins)], "again")
    assert cli("status", run.path) == "run: pending\n"
