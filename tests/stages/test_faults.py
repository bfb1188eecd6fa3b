"""The real stages, stopped at every point where they change the run directory."""

import contextlib
import itertools
import os
import random
import resource
import signal
import traceback
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from harness import SMALL, output_ids, tracked, weights
from inprocess import context, results, start

from rlx.config.compose import compose
from rlx.errors import RlxError
from rlx.launchers.ending import complete
from rlx.runs.metrics import reports
from rlx.runs.shards import read_shard
from rlx.stages.protocol import Interrupted
from rlx.stages.runner import StageRunner
from rlx.stages.walk import walk
from rlx.tracking.tracker import Tracker

pytestmark = pytest.mark.xdist_group("faults")

# Every kind of output: a warm start, parts of shards, epochs with and without state, and pruning.
SETTINGS = [*SMALL, "launcher=local", "name=run", "epochs=3", "checkpoint.every=2", "warm_start.steps=2"]
SETTINGS += ["rollout.save_every=4", "eval.every=2", "eval.tasks=2", "eval.variants.static=null"]
SETTINGS += ["decoding.max_new_tokens=4", "model.prompt.format=raw", "launcher.filesystem_wait_s=0"]


def finish(cfg, runs_dir):
    launch = start(cfg, runs_dir)
    tracker = Tracker(launch)
    with context(launch) as ctx:
        walk(ctx, announce=lambda stage: stage.name == "sample" and tracker.mirror.update())
    assert complete(launch, tracker).state == "completed"
    return launch


@pytest.fixture(scope="module")
def cfg():
    return compose(SETTINGS)


@pytest.fixture(scope="module")
def undisturbed(cfg, tmp_path_factory):
    return finish(cfg, tmp_path_factory.mktemp("undisturbed"))


def in_a_fork(work):
    """The child's wait status. A fork has its imports done, which a hundred restarts could not afford."""
    if (child := os.fork()) == 0:
        try:
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def die_at_a_new_rename(runs_dir, seen_file, skip):
    """SIGKILL just before or after a rename that no earlier life died at, passing over `skip` of them."""
    seen = set(seen_file.read_text().splitlines())
    rename, passed = Path.rename, itertools.count()

    def maybe_die(point):
        # Each life has a launch of its own, so only the first counts as a new point.
        if (
            point not in seen
            and ("launches/" not in point or "launches/0001" in point)
            and next(passed) >= skip
        ):
            with seen_file.open("a") as file:
                file.write(point + "\n")
            os.kill(os.getpid(), signal.SIGKILL)

    def deadly(source, target):
        what = f"discard {source}" if target.name.endswith(".draft") else f"publish {target}"
        what = what.replace(str(runs_dir), "")
        if not source.exists():
            return rename(source, target)
        maybe_die(f"before {what}")
        rename(source, target)
        maybe_die(f"after {what}")

    Path.rename = deadly


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("seed", [None, 1])
def test_a_kill_at_every_publishing_point_changes_nothing(cfg, undisturbed, tmp_path, seed):
    """Without a seed the points come in order, so each is hit. With one, lives have random lengths,
    and checkpoints are written in the background.
    """
    cfg = replace(cfg, checkpoint=replace(cfg.checkpoint, background=bool(seed)))
    (seen := tmp_path / "seen").touch()
    (runs_dir := tmp_path / "runs").mkdir()
    rng = random.Random(seed)

    def life(skip):
        die_at_a_new_rename(runs_dir, seen, skip)
        finish(cfg, runs_dir)

    while (ended := in_a_fork(partial(life, rng.randrange(20) if seed else 0))) != 0:
        assert ended == -signal.SIGKILL
    points = seen.read_text().splitlines()
    print(f"{len(points)} kills")
    if seed is None:
        outputs = {
            file.parent.relative_to(undisturbed.run.path)
            for file in output_ids(undisturbed.run.path, "[efp]*/**/_manifest.json")
        }
        assert {f"{when} publish /run/{path}" for when in ("before", "after") for path in outputs} <= set(
            points
        )

    assert results(start(cfg, runs_dir)) == results(undisturbed)
    (record, history), (_, expected) = tracked(runs_dir)["run"], tracked(undisturbed.run.path.parent)["run"]
    assert (record.info.status, history) == ("FINISHED", expected)


def test_the_undisturbed_run_really_trains(undisturbed):
    final, metrics = results(undisturbed)
    assert final != weights(undisturbed.run.source(undisturbed.cfg))
    assert [value for (_, key), value in metrics.items() if key == "train/steps"] == [2, 2, 2]
    assert all(value < 1e-4 for (_, key), value in metrics.items() if key == "train/logprob_gap")


def test_each_epoch_samples_whole_groups_from_the_weights_before_it(undisturbed):
    for epoch in (1, 2, 3):
        shards = [read_shard(folder) for folder in sorted(undisturbed.run.epoch(epoch).glob("grade/*"))]
        assert [[item.sample for item in shard] for shard in shards] == [[0, 1, 2, 3] * 2] * 2
        assert len({item.task for shard in shards for item in shard}) == 4
        assert {version for shard in shards for item in shard for version in item.versions} == {epoch - 1}


def test_constant_warnings_lose_nothing_and_redo_nothing(cfg, undisturbed, tmp_path):
    made, saved = {}, set()
    for _ in range(100):
        launch = start(cfg, tmp_path)
        with contextlib.suppress(Interrupted), context(launch, warned=lambda: True) as ctx:
            walk(ctx)
        for file, made_as in output_ids(launch.run.path).items():
            assert made.setdefault(file, made_as) == made_as
        saved |= {(part.parts[-4], part.parts[-2]) for part in launch.run.path.glob("epochs/*/progress/*/*")}
        if not launch.pending():
            break
        launch.closed.touch()
    assert {("0000", "train-0000"), ("0001", "sample-0000"), ("0001", "train-0000")} <= saved
    complete(launch)
    assert results(launch) == results(undisturbed)


def test_one_process_for_each_unit_gives_the_resident_result(cfg, undisturbed, tmp_path):
    launch = start(cfg, tmp_path)
    for unit in launch.pending():
        with StageRunner(launch.run, launch.cfg, launch.graph, cpus=1) as ctx:
            walk(ctx, unit)
    complete(launch)
    assert results(launch) == results(undisturbed)


def test_more_epochs_extend_a_run_to_the_same_weights(undisturbed, tmp_path):
    finish(compose([*SETTINGS, "epochs=1"]), tmp_path)
    assert weights(finish(compose(SETTINGS), tmp_path).run.final) == weights(undisturbed.run.final)


def test_a_stage_whose_input_is_missing_or_truncated_says_so(cfg, tmp_path):
    launch = start(cfg, tmp_path)
    sample, grade = (launch.graph.unit(f"epochs/0001/{name}/0000") for name in ("sample", "grade"))
    with context(launch) as ctx:
        for unit in (*launch.pending()[:2], sample):
            with pytest.raises(RlxError, match="sample/0000 is missing"):
                walk(ctx, grade)
            walk(ctx, unit)
        os.truncate(launch.run.output(sample) / "trajectories.parquet", 100)
        with pytest.raises(RlxError, match=r"trajectories\.parquet is damaged: it has 100 bytes"):
            walk(ctx, grade)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_running_out_of_space_spares_the_last_checkpoint(cfg, undisturbed, tmp_path):
    finish(compose([*SETTINGS, "epochs=2"]), tmp_path)

    def without_space():
        launch = start(cfg, tmp_path)
        # Shards fit under this limit, and weights do not.
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))
        with pytest.raises(RlxError, match=r"disk is full.*0003/weights"), context(launch) as ctx:
            walk(ctx)

    assert in_a_fork(without_space) == 0
    assert not list(tmp_path.rglob("*.draft"))
    assert weights(finish(cfg, tmp_path).run.final) == weights(undisturbed.run.final)


def test_an_epoch_without_signal_leaves_the_weights_alone(tmp_path):
    launch = finish(compose([*SETTINGS, "warm_start.steps=0", "reward.jitter=0", "epochs=1"]), tmp_path)
    final, metrics = results(launch)
    assert final == weights(launch.run.source(launch.cfg))
    assert [value for (_, key), value in metrics.items() if key == "train/steps"] == [0]


def test_over_long_prompts_are_dropped_and_counted(tmp_path):
    rows = [f"{'long ' * 20 * (index % 4 == 0)}question {index},{index}" for index in range(40)]
    (tmp_path / "data.csv").write_text("\n".join(["question,answer", *rows]))
    data = [
        "dataset=custom",
        f"dataset.path={tmp_path}/data.csv",
        "dataset.kind=text",
        "model.max_prompt_tokens=50",
    ]
    cfg = compose([*SETTINGS, *data, "warm_start.steps=0", "epochs=1", "rollout.tasks=40", "eval.tasks=40"])
    launch = finish(cfg, tmp_path)
    counts = reports(launch.run, launch.graph)[0].values
    assert counts["data/train_dropped"] + counts["data/eval_dropped"] == 10
    sampled = [item for shard in launch.run.epoch(1).glob("grade/*") for item in read_shard(shard)]
    assert len(sampled) == 4 * counts["data/train_tasks"]
    assert all(item.prompt == f"question {item.task_id}" for item in sampled)
