import errno
import json
import os
import shutil

import pytest
from fabricate import advance, new_launch
from harness import output_ids

from rlx.errors import RlxError
from rlx.runs.checkpoints import prune, rewind
from rlx.runs.directory import Run
from rlx.runs.launch import Launch
from rlx.runs.publish import AlreadyPublished, publishing


def kept(launch, what):
    return sorted(int(folder.parent.name) for folder in launch.run.path.glob(f"epochs/*/{what}"))


def pruned(launch):
    prune(launch.run, launch.cfg, launch.graph)
    return kept(launch, "weights"), kept(launch, "state")


def test_a_failed_write_publishes_nothing_and_frees_its_space(tmp_path):
    with pytest.raises(RlxError, match="disk is full"), publishing(tmp_path / "out") as draft:
        (draft / "half").write_text("written")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert not list(tmp_path.iterdir())


def test_what_is_published_is_never_replaced(tmp_path):
    with publishing(tmp_path / "out") as draft:
        (draft / "file").write_text("first")
    with pytest.raises(AlreadyPublished), publishing(tmp_path / "out") as draft:
        (draft / "file").write_text("second")
    assert (tmp_path / "out/file").read_text() == "first"


def test_two_commands_cannot_both_claim_a_run(tmp_path):
    first = new_launch(tmp_path / "run")
    Launch.claim(first.run, first, first.cfg, launcher="local")
    with pytest.raises(RlxError, match="already active"):
        Launch.claim(first.run, first, first.cfg, launcher="local")


def test_a_newer_format_is_refused(tmp_path):
    record = new_launch(tmp_path / "run").run.record
    (tmp_path / "run/run.json").write_text(json.dumps(record | {"format_version": 99}))
    with pytest.raises(RlxError, match="format version 99"):
        Run.open(tmp_path / "run")


def test_pruning_keeps_the_last_the_best_and_every_nth(tmp_path):
    launch = new_launch(tmp_path / "run", epochs=9, checkpoint={"keep": {"every": 4}})
    advance(launch, 9, accuracy={3: 0.9})
    assert pruned(launch) == ([3, 4, 8, 9], [9])


def test_pruning_spares_weights_that_an_evaluation_still_needs(tmp_path):
    launch = new_launch(tmp_path / "run", epochs=4, checkpoint={"keep": {"best": 0}})
    advance(launch, 4, skip=lambda unit: unit.path == "epochs/0002/eval_grade/0001")
    assert pruned(launch) == ([2, 4], [4])
    advance(launch, 4)
    assert pruned(launch) == ([4], [4])


def test_pruning_spares_what_a_resume_would_go_back_to(tmp_path):
    launch = new_launch(tmp_path / "run", epochs=9)
    advance(launch, 6, states={1, 3}, accuracy={2: 0.8, 5: 0.9})
    assert pruned(launch) == ([2, 3, 5, 6], [3])


def test_nothing_is_pruned_on_the_word_of_a_damaged_checkpoint(tmp_path):
    launch = new_launch(tmp_path / "run", epochs=3)
    advance(launch, 2)
    os.truncate(launch.run.state(2) / "model.safetensors", 3)
    assert pruned(launch) == ([1, 2], [1, 2])
    rewind(launch.run, launch.graph)
    assert launch.run.trained() == [1]


def test_a_resume_goes_back_to_the_last_state_and_drops_what_came_from_lost_weights(tmp_path):
    launch = new_launch(tmp_path / "run", epochs=9)
    advance(launch, 4, states={2})
    before = output_ids(launch.run.path)
    rewind(launch.run, launch.graph)
    after = output_ids(launch.run.path)
    assert after.items() <= before.items()
    survivors = {file.relative_to(launch.run.path).parts[1:3] for file in after}
    assert {name for epoch, name in survivors if epoch == "0003"} == {"sample", "grade"}
    assert not [name for epoch, name in survivors if epoch == "0004"]
    assert launch.pending()[0].path == "epochs/0003/train"


def test_a_truncated_shard_is_made_again_and_no_other(tmp_path):
    launch = new_launch(tmp_path / "run", epochs=2)
    advance(launch, 2, skip=lambda unit: unit.stage.epoch == 2 and unit.stage.name not in ("sample", "grade"))
    os.truncate(launch.run.path / "epochs/0002/grade/0001/_metrics.json", 1)
    rewind(launch.run, launch.graph)
    assert [unit.path for unit in launch.pending()[:2]] == ["epochs/0002/grade/0001", "epochs/0002/train"]


def test_the_only_checkpoint_being_damaged_is_an_error_and_not_a_fresh_start(tmp_path):
    launch = new_launch(tmp_path / "run", epochs=5)
    advance(launch, 3)
    pruned(launch)
    os.truncate(launch.run.state(3) / "model.safetensors", 3)
    with pytest.raises(RlxError, match=r"0003/state/model\.safetensors is damaged"):
        rewind(launch.run, launch.graph)
    assert launch.run.trained() == [1, 2, 3]


def test_a_deleted_state_is_an_error_and_not_a_fresh_start(tmp_path):
    launch = new_launch(tmp_path / "run", epochs=5)
    advance(launch, 3)
    pruned(launch)
    shutil.rmtree(launch.run.state(3))
    with pytest.raises(RlxError, match="0003/state is missing"):
        rewind(launch.run, launch.graph)
    assert launch.run.trained() == [1, 2, 3]


def test_old_samples_may_be_deleted_to_save_space(tmp_path):
    launch = new_launch(tmp_path / "run", epochs=5)
    advance(launch, 3)
    for name in ("sample", "grade", "eval_sample"):
        shutil.rmtree(launch.run.epoch(2) / name)
    rewind(launch.run, launch.graph)
    assert launch.pending()[0].path == "epochs/0004/sample/0000"
