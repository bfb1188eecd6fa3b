import time
from dataclasses import asdict, replace

import pytest
from fabricate import advance, new_launch, publish

from rlx import meter
from rlx.plan import Stage
from rlx.reporting.trouble import remarks
from rlx.runs import activity
from rlx.runs.activity import Activity, ActivityRecorder, activities, unpublished_gpu_seconds
from rlx.runs.manifest import MANIFEST, read_json
from rlx.runs.publish import write_json
from rlx.runs.timing import Span

SAMPLE = Stage("sample", 1, 2)


def record(launch, name, stage=SAMPLE, age=0.0, seconds=10, stopped=False, **counts):
    """Each count is what is done, and the total."""
    end = time.time() - age
    counts = {
        what: asdict(meter.Count(total, 0, done, end - seconds)) for what, (done, total) in counts.items()
    }
    units = [unit.path for unit in stage.units]
    found = Activity(stage.name, stage.epoch, units, True, end - seconds, end, counts, stopped)
    write_json(launch.path / "activity" / f"{name}.json", asdict(found))
    return found


def test_status_adds_up_the_live_ranks_of_a_stage(cli, tmp_path):
    launch = new_launch(tmp_path / "run", epochs=2)
    advance(launch, 0)
    assert "progress" not in cli("status", launch.run.path).replace(str(tmp_path), "")
    record(launch, "a", sequences=(10, 32))
    record(launch, "b", sequences=(15, 32))
    record(launch, "killed", age=600, sequences=(30, 32))
    record(launch, "stopped", stopped=True, sequences=(30, 32))
    (launch.path / "activity/damaged.json").write_text("{")
    assert "25 of 64 sequences, 2.5 a second" in cli("status", launch.run.path)

    advance(launch, 1, skip=lambda unit: unit.stage.name == "train" or unit.stage.evaluates)
    for rank in "ab":
        record(launch, rank, Stage("train", 1), seconds=600, steps=(3, 16))
    assert "3 of 16 steps, 3.3 min each" in cli("status", launch.run.path)


def test_a_rank_records_its_counts_and_leaves_a_record_only_if_it_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(activity, "INTERVAL_S", 0.01)
    launch = new_launch(tmp_path / "run")
    with ActivityRecorder(launch, None, has_gpu=True, born=time.time()) as recorder:
        recorder.begin(SAMPLE)
        meter.expect("sequences", 8)
        meter.add("sequences", 3)
        while [each.counts.get("sequences", {}).get("done") for each in activities(launch)] != [3]:
            time.sleep(0.01)
    assert not list(activities(launch))

    with pytest.raises(MemoryError), ActivityRecorder(launch, None, True, time.time() - 3600) as recorder:
        recorder.begin(Stage("train", 1))
        for step in meter.counted("steps", range(9), skip=2):
            meter.add("sequences", 5)
            if step == 6:
                raise MemoryError
    (left,) = activities(launch)
    assert left.stopped and list(left.counts) == ["steps"]
    assert [left.counts["steps"][name] for name in ("skipped", "done", "total")] == [2, 4, 9]
    assert unpublished_gpu_seconds(launch.run) == pytest.approx(3600, abs=60)


def test_an_attempt_counts_unless_its_own_outputs_do(tmp_path):
    launch = new_launch(tmp_path / "run")
    advance(launch, 1)
    record(launch, "failed", age=5000, seconds=700)
    last = record(launch, "published", seconds=900)
    write_json(launch.path / "activity/cpu.json", asdict(replace(last, has_gpu=False, units=["none"])))
    for unit in SAMPLE.units:
        file = launch.run.output(unit) / MANIFEST
        span = Span(last.started, last.started + 1, last.updated + 2, 0, 1, True, 0)
        write_json(file, read_json(file) | {"timing": asdict(span)})
    assert unpublished_gpu_seconds(launch.run) == pytest.approx(700)


def test_an_overdue_run_is_called_late(cli, tmp_path, monkeypatch):
    launch = new_launch(tmp_path / "run", epochs=3)
    advance(launch, 2)
    monkeypatch.setattr("rlx.cli.status.expected_finish", lambda launch: time.time() - 1200)
    assert "expected to finish late, by 20 min so far" in cli("status", launch.run.path)


HEALTHY = {"samples": 64, "groups_used": 5, "accuracy": 0.4, "truncated": 0.1, "steps": 1}
HEALTHY |= {"entropy": 1.0, "logprob_gap": 0.02, "grad_norm": 1}


def trained(folder, latest, **settings):
    """Three healthy epochs, and then three with these changes."""
    launch = new_launch(folder, epochs=6, eval={"tasks": 0}, **settings)
    for unit in launch.pending():
        values = HEALTHY | (latest if unit.stage.epoch > 3 else {})
        publish(launch, unit, measured={f"train/{name}": value for name, value in values.items()})
    return launch


@pytest.mark.parametrize(
    ("latest", "staleness", "expected"),
    [
        ({}, 0, {}),
        ({"groups_used": 1}, 0, {"constant groups": "decoding.temperature"}),
        ({"groups_used": 1, "accuracy": 0.02}, 0, {"constant groups": "warm_start.steps"}),
        # Without a step, an entropy of 0 is no measurement.
        ({"groups_used": 0, "accuracy": 1, "steps": 0, "entropy": 0}, 0, {"constant groups": "harder"}),
        ({"truncated": 0.7}, 0, {"cut off": "decoding.max_new_tokens from 256"}),
        ({"truncated": 1, "accuracy": 0.7}, 0, {}),
        ({"entropy": 0.1}, 0, {"entropy collapsed": "trainer.entropy_coef"}),
        ({"logprob_gap": 0.04}, 0, {}),
        ({"logprob_gap": 0.2}, 0, {"growing gap": "model.dtype"}),
        ({"logprob_gap": 0.2}, 2, {"growing gap": "rollout.staleness from 2"}),
    ],
)
def test_each_sign_of_trouble_names_its_setting(tmp_path, latest, staleness, expected):
    found = remarks(trained(tmp_path / "run", latest, rollout={"staleness": staleness}))
    assert [each.sign for each in found] == list(expected)
    assert all(expected[each.sign] in each.explanation for each in found)


def test_trouble_shows_in_the_list_and_in_a_runs_details(cli, tmp_path):
    launch = trained(tmp_path / "runs/short", {"truncated": 0.7})
    heading, row, advice = cli("status", tmp_path / "runs").splitlines()
    assert heading.endswith("trouble") and row.endswith("cut off") and advice.endswith("runs/short")
    assert "Note: 70% of the responses are cut off." in cli("status", launch.run.path)
