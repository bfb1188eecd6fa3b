"""Read back with TensorBoard's own reader, and from the file that `wandb sync` would upload."""

import json
import struct
import threading

import pytest
from fabricate import advance, new_launch, republish
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

from rlx.config.tracking import TrackingConfig, WandbConfig
from rlx.errors import RlxError
from rlx.plan import Stage, Unit
from rlx.runs.launch import Outcome
from rlx.runs.metrics import METRICS
from rlx.tracking.tracker import Tracker
from rlx.tracking.views import update_views
from rlx.tracking.wandb_view import offline_folders

BOARD = TrackingConfig(tensorboard=True)


@pytest.fixture(autouse=True)
def wandb_stays_here(tmp_path, monkeypatch):
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))


def curve(launch, key):
    events = EventAccumulator(str(launch.run.path / "tensorboard")).Reload()
    return [(each.step, round(each.value, 4)) for each in events.Scalars(key)]


def event_file(launch):
    (file,) = launch.run.path.glob("tensorboard/events*")
    return file


def test_tensorboard_gets_each_value_once_and_in_order(tmp_path):
    launch = new_launch(tmp_path / "run", epochs=3)
    scores = {0: 0.1, 1: 0.2, 2: 0.3}
    advance(launch, 1, accuracy=scores, skip=lambda unit: unit.stage.evaluates and unit.stage.epoch == 1)
    assert update_views(launch, BOARD) == {}
    first = event_file(launch)
    advance(launch, 2, accuracy=scores, skip=lambda unit: unit.stage.evaluates and unit.stage.epoch == 1)
    for _ in range(2):
        update_views(launch, BOARD)
    assert event_file(launch) == first
    assert curve(launch, "train/loss") == [(1, 1), (2, 0.5)]

    advance(launch, 2, accuracy=scores)
    update_views(launch, BOARD)
    assert curve(launch, "eval/greedy/accuracy") == list(scores.items())


@pytest.mark.parametrize("mishap", ["redone", "torn", "deleted", "record damaged"])
def test_tensorboard_is_written_afresh_when_it_is_no_longer_true(tmp_path, mishap):
    launch = new_launch(tmp_path / "run", epochs=2)
    advance(launch, 1)
    update_views(launch, BOARD)
    file = event_file(launch)
    if mishap == "redone":
        republish(launch, Unit(Stage("train", 1)), METRICS, {"train/loss": 7})
    elif mishap == "torn":
        file.write_bytes(file.read_bytes() + b"half")
    elif mishap == "deleted":
        file.unlink()
    else:
        file.with_name("sent.json").write_text("{")
    advance(launch, 2)
    assert update_views(launch, BOARD) == {}
    assert curve(launch, "train/loss") == [(1, 7 if mishap == "redone" else 1), (2, 0.5)]


def wandb_records(launch):
    """The file is in LevelDB's log format: blocks of 32 KiB, and a header of 7 bytes for each piece."""
    (folder,) = offline_folders(launch.run.path / "wandb")
    data, at, pieces = next(folder.glob("*.wandb")).read_bytes(), 7, b""
    while at + 7 <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pieces += data[at + 7 : (at := at + 7 + length)]
        at += left if (left := -at % 32768) < 7 else 0
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def values(items):
    return {each.key or ".".join(each.nested_key): json.loads(each.value_json) for each in items}


def test_a_run_leaves_one_whole_folder_for_wandb_when_it_ends(cli, tmp_path):
    tracking = {"tensorboard": True, "wandb": {"project": "study"}}
    launch = new_launch(tmp_path / "run", label="seed=3", epochs=2, seed=3, tracking=tracking)
    advance(launch, 1)
    assert update_views(launch, launch.cfg.tracking) == {}
    assert not offline_folders(launch.run.path / "wandb")
    cli("track", launch.run.path)
    advance(launch, 2, accuracy={2: 0.75})
    launch.decide(Outcome("completed"))
    assert Tracker(launch).flush() is None

    records = list(wandb_records(launch))
    (run,) = (each.run for each in records if each.HasField("run"))
    assert (run.project, run.display_name, values(run.config.update)["seed"]) == ("study", "seed=3", 3)
    rows = [values(each.history.item) for each in records if each.HasField("history")]
    assert [(row["epoch"], row["train/loss"]) for row in rows if "train/loss" in row] == [(1, 1), (2, 0.5)]
    assert [row["eval/greedy/accuracy"] for row in rows if "eval/greedy/accuracy" in row] == [0.5, 0.5, 0.75]
    assert curve(launch, "train/loss") == [(1, 1), (2, 0.5)]

    (folder,) = offline_folders(launch.run.path / "wandb")
    assert f"sync {folder}" in cli("track", launch.run.path)
    assert f"sync {folder}" in cli("status", launch.run.path)


def test_a_view_is_filled_in_afterwards_and_its_failure_is_shown(cli, tmp_path):
    launch = new_launch(tmp_path / "runs/one", epochs=1)
    advance(launch, 1)
    assert "Add --tensorboard or --wandb" in cli.refusal("track", tmp_path / "runs")
    assert "needs --wandb PROJECT" in cli.refusal("track", tmp_path / "runs", "--online")
    (obstacle := launch.run.path / "tensorboard/events.out.tfevents.0000000001.rlx").mkdir(parents=True)
    assert "one: IsADirectoryError" in cli.refusal("track", tmp_path / "runs", "--tensorboard")
    obstacle.rmdir()
    assert f"--logdir {tmp_path}/runs" in cli("track", tmp_path / "runs", "--tensorboard")
    assert curve(launch, "train/loss") == [(1, 1)]


def test_unusable_settings_are_refused(monkeypatch):
    for wandb in (WandbConfig(project="team/study"), WandbConfig(project=" "), WandbConfig(mode="later")):
        with pytest.raises(RlxError, match=r"tracking\.wandb\."):
            TrackingConfig(wandb=wandb).check()
    monkeypatch.setattr("rlx.config.tracking.distributions", lambda name: [])
    with pytest.raises(RlxError, match="pip install tensorboard"):
        BOARD.check()


def test_a_slow_view_is_no_failure_of_mlflows(tmp_path, monkeypatch):
    launch = new_launch(tmp_path / "run", epochs=1)
    tracker, release = Tracker(launch), threading.Event()
    monkeypatch.setattr(tracker.mirror, "update", lambda: "its-id")
    monkeypatch.setattr("rlx.tracking.tracker.update_views", lambda *_: release.wait())
    try:
        assert tracker.flush(patience=5) is None
        assert json.loads((launch.run.path / "tracking.json").read_text())["run_id"] == "its-id"
        # The next update cannot start.
        assert tracker.flush(patience=0) == "the last update did not finish"
    finally:
        release.set()
