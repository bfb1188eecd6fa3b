"""What a run has earned survives damage, extension, copying and a corrected reward."""

import os
import shutil
from dataclasses import replace

import pytest
from fabricate import advance, new_launch

from rlx.checksums import remember
from rlx.errors import RlxError
from rlx.launchers.status import status
from rlx.plan import Stage, Unit
from rlx.runs import final
from rlx.runs.checkpoints import prune, rewind
from rlx.runs.directory import Run
from rlx.runs.final import publish_final
from rlx.runs.fingerprint import fingerprint
from rlx.runs.launch import Launch
from rlx.runs.manifest import MANIFEST, damage, read_json
from rlx.runs.mending import mend_reward
from rlx.runs.models import keep_models
from rlx.runs.publish import discard, publishing, write_json

WEIGHTS = "model.safetensors"


def zero(file, start, count=4):
    with file.open("r+b") as stream:
        stream.seek(start, os.SEEK_END)
        stream.write(bytes(count))


def finish(launch):
    """Each epoch's weights name it."""
    run, last = launch.run, launch.cfg.epochs
    advance(launch, last)
    discard(run.weights(last))
    with publishing(run.weights(last)) as draft:
        (draft / WEIGHTS).write_text(f"epoch {last}")
    publish_final(run, launch.cfg, launch.graph)
    prune(run, launch.cfg, launch.graph)


def extend(launch, epochs):
    return Launch.claim(launch.run, launch, replace(launch.cfg, epochs=epochs), launcher="local")


def test_a_tail_of_zeros_is_named_and_a_resume_goes_back_if_it_can(tmp_path, caplog):
    launch = new_launch(tmp_path / "run", epochs=5)
    advance(launch, 2)
    zero(launch.run.state(2) / WEIGHTS, -4)
    rewind(launch.run, launch.graph)
    assert launch.run.trained() == [1] and f"0002/state/{WEIGHTS} is damaged" in caplog.text
    zero(launch.run.weights(1) / WEIGHTS, -4)
    with pytest.raises(RlxError, match=f"0001/weights/{WEIGHTS} is damaged: it does not match the checksum"):
        rewind(launch.run, launch.graph)


def test_the_end_of_a_large_file_is_always_checked_and_its_middle_before_loading(tmp_path):
    run = Run(tmp_path)
    with publishing(run.state(1)) as draft:
        (draft / "agent").mkdir()
        (draft / "agent" / WEIGHTS).write_bytes(b"x" * 200_000)
    file = run.state(1) / "agent" / WEIGHTS
    run.verify(file.parent)
    zero(file, -100_000)
    assert damage(run.state(1), budget=0) is None
    with pytest.raises(RlxError, match=f"agent/{WEIGHTS} is damaged"):
        run.verify(file.parent)
    zero(file, -4)
    assert f"agent/{WEIGHTS} is damaged" in damage(run.state(1), budget=0)


def test_the_checksum_is_that_of_the_moment_of_writing(tmp_path):
    with publishing(tmp_path / "out") as draft:
        (file := draft / WEIGHTS).write_bytes(b"tensors")
        remember(file)
        written = file.stat()
        zero(file, -4)
        os.utime(file, ns=(written.st_atime_ns, written.st_mtime_ns))
    assert "does not match the checksum" in damage(tmp_path / "out")


@pytest.mark.parametrize("early_release", [False, True])
def test_final_stays_until_its_successor_is_whole_and_serves_its_heirs_after(
    tmp_path, monkeypatch, early_release
):
    first = new_launch(tmp_path / "parent", epochs=1, checkpoint={"keep": {"best": 0}})
    finish(first)
    parent, heir = first.run, new_launch(tmp_path / "heir").run
    pinned = {"model.path": {"folder": str(parent.final)}}
    heir.repin(replace(heir.pins, models=pinned, digests={"model.path": fingerprint(parent.final)}))
    if early_release:
        manifest = read_json(parent.final / MANIFEST)
        write_json(
            parent.final / MANIFEST, {k: manifest[k] for k in ("id", "published", "sizes")} | {"inputs": {}}
        )
    else:
        keep_models(heir)

    second = extend(first, 2)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="no room"):
        patch.setattr(final, "link_files", lambda *_: (_ for _ in ()).throw(OSError("no room")))
        finish(second)
    assert (parent.final / WEIGHTS).read_text() == "epoch 1"
    finish(second)
    assert (parent.final / WEIGHTS).read_text() == "epoch 2" and not parent.weights(1).exists()
    assert parent.old_final.exists() == early_release
    if not early_release:
        shutil.rmtree(parent.path)
    assert (heir.checked_model("model.path") / WEIGHTS).read_text() == "epoch 1"


@pytest.mark.parametrize("early_release", [False, True])
def test_a_copy_is_a_run_of_its_own_and_a_moved_run_stays_itself(tmp_path, early_release):
    launch = new_launch(tmp_path / "run", name="run", runs_dir=str(tmp_path))
    record, token = launch.run.record, launch.token
    if early_release:
        write_json(tmp_path / "run/run.json", {key: record[key] for key in record if key != "place"})
    write_json(launch.window_file(1), {"prepare": "7"})

    def is_original(name):
        (run := Run.open(tmp_path / name)).settle()
        assert (Launch.latest(run).token == token) == (run.record["id"] == record["id"])
        return run.record["id"] == record["id"]

    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    (tmp_path / "run").rename(tmp_path / "renamed")
    assert Launch.latest(Run.open(tmp_path / "copy")).inherited
    assert not any(item.job_id for item in status(Run.open(tmp_path / "copy")).stages)
    assert not is_original("copy") and is_original("renamed")
    # As a move to another file system does it.
    shutil.copytree(tmp_path / "renamed", tmp_path / "elsewhere/run")
    shutil.rmtree(tmp_path / "renamed")
    assert is_original("elsewhere/run") and not is_original("copy")
    assert not extend(Launch.latest(Run.open(tmp_path / "copy")), 9).inherited


@pytest.mark.parametrize("half_trained", [False, True])
def test_no_epoch_or_score_mixes_a_reward_with_its_correction(tmp_path, cli, half_trained):
    launch = new_launch(tmp_path / "run", epochs=4, rollout={"staleness": 1})
    run = launch.run
    run.repin(replace(run.pins, reward_sources={"r.py": "faulty"}))
    advance(launch, 1, skip=lambda unit: unit.path == "epochs/0001/eval_grade/0001")
    advance(launch, 3, skip=lambda unit: unit.stage.name not in ("sample", "grade"))
    if half_trained:
        with publishing(run.progress(Unit(Stage("train", 2))) / "000001") as draft:
            (draft / WEIGHTS).write_text("saved")
    mend_reward(run, launch.graph, replace(run.pins, reward_sources={"r.py": "right"}))

    def epochs(stage):
        return sorted({int(path.parts[-3]) for path in run.path.glob(f"epochs/*/{stage}/0*")})

    first, pins = 2 + half_trained, Run.open(run.path).pins
    assert (epochs("sample"), epochs("grade")) == ([1, 2, 3], list(range(1, first)))
    assert (epochs("eval_sample"), epochs("eval_grade")) == ([0, 1], [0])
    assert pins.reward_sources == {"r.py": "right"} and pins.reward_changes[0]["sources"] == {
        "r.py": "faulty"
    }
    for command in ("status", "report"):
        assert f"reward corrected from epoch {first}" in cli(command, run.path)
