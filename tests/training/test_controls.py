"""Passes, schedules, dynamic sampling and early stopping, inside whole runs in this process."""

from dataclasses import replace

import pytest
import torch
from harness import SMALL, setting
from inprocess import metric, results, start, trajectories, walk_through
from models.specimens import lively_model
from training.epochs import GRPO, graded, settings, train

from rlx.config.compose import compose
from rlx.plan import plan
from rlx.runs.shards import read_shard
from rlx.runs.stopping import STOPPED, certain, stalled_at
from rlx.serving.native import NativeSampler
from rlx.stages.batches import BatchRunner
from rlx.stages.protocol import Interrupted
from rlx.stages.tasks import draw
from rlx.training.config import TrainerConfig
from rlx.training.schedule import rate
from rlx.training.trainer import Trainer
from rlx.world import World

BASE = [*SMALL, "launcher=local", "launcher.filesystem_wait_s=0", "model.prompt.format=raw"]
BASE += ["rollout.tasks=2", "rollout.shards=1", "rollout.group_size=2", "decoding.max_new_tokens=4"]
BASE += ["model.dtype=float32", "eval.tasks=0", "trainer.steps_per_epoch=1"]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"warmup_epochs": 2}, [0.5, 1, 1, 1, 1, 1]),
        ({"schedule": "linear", "warmup_epochs": 2, "decay_epochs": 2}, [0.5, 1, 1, 0.5, 0, 0]),
        ({"schedule": "cosine", "decay_epochs": 3, "min_lr_ratio": 0.2}, [1, 0.8, 0.4, 0.2, 0.2, 0.2]),
    ],
)
def test_the_rate_by_epoch(fields, expected):
    assert [rate(TrainerConfig(lr=1, **fields), epoch, 2, 4) for epoch in range(1, 7)] == pytest.approx(
        expected
    )


def test_the_optimiser_follows_dllm_rls_cosine_in_every_epoch(tmp_path, monkeypatch):
    rates, step = [], torch.optim.AdamW.step
    monkeypatch.setattr(
        torch.optim.AdamW, "step", lambda own: rates.append(own.param_groups[0]["lr"]) or step(own)
    )
    folder = lively_model(tmp_path, layers=1)
    cfg = settings(schedule="epoch_cosine", steps_per_epoch=2, passes=2, **GRPO)
    trainer = Trainer(folder, cfg, World(), "float32")
    for trainer.epoch in (1, 2):
        train(trainer, graded(folder, [[1, 0]]))
    assert [each / cfg.lr for each in rates] == pytest.approx([1, 0.905, 0.655, 0.345] * 2, abs=1e-3)


@pytest.mark.parametrize(
    "own", ["model=llada trainer=espo", "model=sdar trainer=distill", "model=sdar trainer=vrpo"]
)
def test_passes_and_a_schedule_resume_and_extend_to_the_same_bits(tmp_path, own):
    overrides = [*BASE, *own.split(), "trainer.passes=2", "trainer.warmup_epochs=2"]
    overrides += [] if "vrpo" in own else ["trainer.entropy_coef=0.01"]
    whole = walk_through(compose([*overrides, "name=whole"]), tmp_path)
    walk_through(compose([*overrides, "name=stopped", "epochs=1"]), tmp_path)
    assert results(walk_through(compose([*overrides, "name=stopped"]), tmp_path, warned=True)) == results(
        whole
    )
    assert (metric(whole, "train/lr"), metric(whole, "train/steps")) == ([5e-5, 1e-4], [2, 2])
    assert min(metric(whole, "train/entropy")) > 1 and min(metric(whole, "train/grad_norm")) > 0


def test_dynamic_sampling_refills_within_its_bound_however_it_is_sharded(tmp_path):
    (tmp_path / "odd.py").write_text(
        "def reward(prompt, completion, prompt_ids, completion_ids, **row):\n"
        "    return sum(completion_ids) / 1e4 * (int(prompt[0]) % 2)\n"
    )
    own = [*BASE, "reward=python", setting("reward.function", f"{tmp_path}/odd.py:reward"), "reward.jitter=0"]
    own += ["epochs=1", "rollout.tasks=6", "rollout.refills=2", "reward.trial_rows=0"]
    whole = walk_through(compose([*own, "name=whole"]), tmp_path)
    split = walk_through(
        compose([*own, "name=split", "rollout.shards=2", "rollout.save_every=2"]), tmp_path, True
    )
    odd = {item.task: int(item.prompt[0]) % 2 for item in trajectories(whole, 1, "grade")}
    assert {item.task for item in trajectories(split, 1, "grade")} == odd.keys()
    assert metric(whole, "train/groups_used") == metric(split, "train/groups_used") == [sum(odd.values())]

    merged = walk_through(
        compose([*own, "name=merged", "rollout.shards=2", "rollout.merge_shards=true"]), tmp_path
    )
    for shard in ("sample/0000", "sample/0001"):
        ours, theirs = (read_shard(each.run.epoch(1) / shard) for each in (merged, split))
        assert {item.task for item in ours} == {item.task for item in theirs}

    places, expected = draw(64, 18, 0, 1).reshape(3, 6).T.tolist(), []
    for tasks in places:
        expected += tasks[: next((at + 1 for at, task in enumerate(tasks) if odd[task]), 3)]
    assert sorted(odd) == sorted(expected) and 6 < len(odd) < 18


def test_merged_shards_are_one_batch_even_if_a_resume_finds_some_of_them_done(tmp_path, monkeypatch):
    cfg = compose([*BASE, "epochs=1", "rollout.tasks=3", "rollout.shards=3", "rollout.turns=2"])
    sizes, generate, publish = [], NativeSampler.generate, BatchRunner._publish
    monkeypatch.setattr(
        NativeSampler, "generate", lambda *a, **more: sizes.append(len(a[1])) or generate(*a, **more)
    )

    def sampled(name, merge):
        own = replace(cfg, name=name, rollout=replace(cfg.rollout, merge_shards=merge))
        launch = walk_through(own, tmp_path)
        return [read_shard(shard) for shard in sorted(launch.run.epoch(1).glob("sample*/*"))]

    def die_at_the_second_shard(own, unit, trajectories):
        if unit.shard == 1:
            monkeypatch.setattr(BatchRunner, "_publish", publish)
            raise Interrupted
        publish(own, unit, trajectories)

    apart, whole = sampled("apart", False), sampled("whole", True)
    monkeypatch.setattr(BatchRunner, "_publish", die_at_the_second_shard)
    assert sampled("resumed", True) == whole
    assert sizes == [2, 2, 2, 4, 4, 4, 6, 12, 6, 6, 12]
    written = [[[(item.task, item.text) for item in shard] for shard in each] for each in (apart, whole)]
    assert written[0] == written[1]


def test_a_score_must_beat_the_best_by_the_margin():
    scores = {0: 0.2, 5: 0.1, 10: 0.5, 15: 0.52, 20: 0.4, 25: 0.9}
    assert [stalled_at(scores, *rule) for rule in ((1, 0), (2, 0), (2, 0.05))] == [5, None, 20]


def test_a_stalled_run_ends_as_a_shorter_one_would_and_stays_ended(tmp_path):
    own = [*BASE, "eval.tasks=1", "trainer.lora.rank=2"]
    short = walk_through(compose([*own, "name=short", "epochs=2"]), tmp_path)
    own += ["eval.patience=2", "epochs=5"]
    launch = walk_through(compose([*own, "name=whole"]), tmp_path)
    assert (launch.cfg.epochs, launch.run.trained()) == (2, [1, 2])
    assert results(launch) == results(short)
    # As if it had been killed between the evaluation and the record of its verdict.
    (launch.run.path / STOPPED).unlink()
    assert not start(compose([*own, "name=whole", "epochs=9"]), tmp_path).pending()


def test_no_job_is_queued_past_an_evaluation_that_could_end_the_run():
    cfg = compose([*BASE, "eval.tasks=1", "eval.every=2", "eval.patience=2", "epochs=9"])
    pending = plan(cfg).pending(lambda unit: False)
    assert certain(pending, cfg)[-1].path == "epochs/0004/eval_grade/0000"
