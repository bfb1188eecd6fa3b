"""Several datasets, rewards and plug-ins in one run, on the real stages."""

import json
from collections import Counter

import pytest
from harness import setting
from inprocess import context, metric, start, trajectories, walk_through, with_advantages

from rlx.config.compose import compose
from rlx.errors import RlxError
from rlx.stages.walk import walk

pytestmark = pytest.mark.xdist_group("variants")

REWARDS = """
def main(completion_ids, completion, **row):
    return {"reward": completion_ids[0] / 1000, "first": 1}

def extra(completion_ids, completion, **row):
    if row.get("broken"):
        raise ValueError("no such column")
    return 10 + completion_ids[0] / 1000

def bonus(completion, **row):
    return 4
"""


@pytest.fixture
def settings(tmp_path):
    def settings(**extra_columns):
        for name, columns in (("main", {}), ("extra", extra_columns)):
            rows = [
                {"id": f"{name}{n}", "question": f"{name} {n}?", "answer": "1", **columns} for n in range(40)
            ]
            (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        (tmp_path / "rewards.py").write_text(REWARDS)
        return [
            *(
                "experiment=smoke",
                "model=smollm",
                "launcher=local",
                "launcher.filesystem_wait_s=0",
                "epochs=1",
            ),
            *("rollout.tasks=8", "rollout.group_size=2", "decoding.max_new_tokens=2", "eval.tasks=2"),
            *("dataset=custom", setting("dataset.path", tmp_path / "main.jsonl"), "dataset.weight=3"),
            *("+dataset@datasets.extra=custom", setting("datasets.extra.path", tmp_path / "extra.jsonl")),
            *("reward=python", setting("reward.function", f"{tmp_path}/rewards.py:main")),
            f"reward.plus=['0.5*{tmp_path}/rewards.py:bonus']",
            *(
                "+reward@rewards.extra=python",
                setting("rewards.extra.function", f"{tmp_path}/rewards.py:extra"),
            ),
        ]

    return settings


def test_each_dataset_has_its_share_its_reward_and_its_curves(settings, tmp_path):
    launch = walk_through(compose(settings()), tmp_path / "runs")
    samples = trajectories(launch, 1, "grade")
    assert Counter(item.dataset for item in samples) == {None: 12, "extra": 4}
    for item in [*samples, *trajectories(launch, 1, "eval_grade")]:
        assert item.task_id.startswith(item.dataset or "main")
        assert item.grade.reward == pytest.approx(
            (10 if item.dataset else 2) + item.completion.tokens[0] / 1000
        )
    variant, own = launch.cfg.variants()[0], launch.cfg.dataset.name
    floors = {f"train/{own}": 2, "train/extra": 10, f"eval/{variant}": 2, f"eval/extra/{variant}": 10}
    assert {name: metric(launch, f"{name}/reward")[-1] // 1 for name in floors} == floors
    for prefix in ("train", f"train/{own}", f"eval/{variant}"):
        assert [metric(launch, f"{prefix}/components/{name}")[-1] for name in ("first", "bonus")] == [1, 4]


def test_a_small_datasets_broken_reward_does_not_hide_among_the_others(settings, tmp_path):
    more = ["eval.tasks=0", "reward.max_error_share=0.3", "rewards.extra.trial_rows=0"]
    with pytest.raises(RlxError, match=r"failed on 2 of 2 completions.*no such column"):
        walk_through(compose([*settings(broken=True), *more]), tmp_path / "runs")


def test_stages_run_the_plug_in_as_it_was_at_the_launch(settings, tmp_path):
    file = tmp_path / "method.py"
    file.write_text("def constant(group):\n    return [0.25 for _ in group.rewards]\n")
    more = ["eval.tasks=0", setting("trainer.advantage", f"{file}:constant"), "trainer=grpo"]
    launch = start(compose([*settings(), *more]), tmp_path / "runs")
    file.unlink()
    with context(launch) as runner:
        walk(runner)
    samples = with_advantages(launch, 1)
    assert {item.advantage for item in samples} == {0.25}
