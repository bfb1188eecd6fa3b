"""What is shown beside a score: dropped tasks, the reward's components, each dataset, and advantages."""

import json

import pytest
from fabricate import advance, new_launch, republish

from rlx.config.convert import from_values
from rlx.runs.advantages import write_advantages
from rlx.runs.manifest import MANIFEST, read_json
from rlx.runs.metrics import DROPPED, METRICS, TOTALS, score_records
from rlx.runs.publish import write_json
from rlx.runs.shards import read_shard
from rlx.runs.totals import evaluation_totals, training_metrics
from rlx.trajectory import Completion, Grade, Trajectory

CAUSAL = {"architecture": "llama"}


def evaluated(folder, kept, dropped, **sums):
    """On twenty tasks."""
    launch = new_launch(folder, epochs=1, model=CAUSAL)
    advance(launch, 1, measured={"train/components/format": 0.25})
    republish(launch, *launch.graph.stages[0].units, DROPPED, {"train": [], "eval": dropped})
    republish(launch, *launch.graph.stages[0].units, METRICS, {"data/eval_tasks": kept})
    sums |= {"samples": 10, "tasks": 10, "accuracy": 5, "_accuracy_squares": 5}
    for unit in (unit for stage in launch.graph.evaluations for unit in stage.units):
        republish(launch, unit, TOTALS, {"greedy/": sums})
    return launch


# With more tasks than `eval.tasks`, the first twenty that fit end at position 21.
@pytest.mark.parametrize(("kept", "count"), [(20, 3), (50, 2)])
def test_a_score_says_how_many_tasks_it_leaves_out(cli, tmp_path, kept, count):
    launch = evaluated(tmp_path / "run", kept, [0, 20, 22])
    note = f"leaves out {count} of {20 + count} tasks for over-long prompts"
    assert note in cli("status", tmp_path) and note in cli("status", tmp_path / "run")
    assert note in cli("report", tmp_path, "--html", tmp_path / "page.html")
    assert note in (tmp_path / "page.html").read_text()
    assert json.loads(cli("report", tmp_path, "--json"))[0]["dropped"] == {"greedy": count}
    assert cli("report", tmp_path, "--csv").endswith(f",{count}\n")
    assert [each["dropped"] for each in score_records(launch.run, launch.cfg, launch.graph)] == [count] * 2


def test_components_get_curves_and_one_named_accuracy_is_no_score(cli, tmp_path):
    evaluated(tmp_path / "run", 20, [], **{"components/accuracy": 9})
    (record,) = json.loads(cli("report", tmp_path, "--json", "--html", tmp_path / "page.html"))
    page = (tmp_path / "page.html").read_text()
    assert list(record["scores"]) == ["greedy"] and "leaves out" not in page
    assert "Training: component format" in page and "Evaluation, greedy: component accuracy" in page


def test_each_dataset_has_its_own_means():
    cfg = from_values(
        {"dataset": {"name": "sums"}, "datasets": {"code": {"name": "mbpp"}}},
        {"eval": {"variants": {"greedy": {"temperature": 0}}}},
    )
    rows = [(None, 1, {}), (None, 1, {}), ("code", 0.5, {"tests": 0.5}), ("code", 0, {"tests": 0})]
    trajectories = [
        Trajectory(
            **{"task": task, "task_id": str(task), "sample": 0, "dataset": dataset, "variant": "greedy"},
            **{
                "prompt_ids": [1],
                "prompt": "",
                "completion": Completion(tokens=[2]),
                "versions": [0],
                "text": "",
            },
            grade=Grade(
                reward=reward, correct=reward == 1, verdict="wrong", detail=json.dumps({"components": parts})
            ),
        )
        for task, (dataset, reward, parts) in enumerate(rows)
    ]
    found = training_metrics(trajectories, cfg)
    assert (found["reward"], found["sums/reward"], found["code/reward"]) == (0.625, 1, 0.25)
    assert found["components/tests"] == found["code/components/tests"] == 0.25
    assert evaluation_totals(trajectories, cfg)["code/greedy/"]["reward"] == 0.5


def test_samples_show_the_advantages_that_were_trained_on(cli, tmp_path):
    launch = new_launch(tmp_path / "run", epochs=1, model=CAUSAL)
    advance(launch, 1)
    trained = read_shard(launch.run.epoch(1) / "grade/0001")
    trained[0].advantage, trained[1].advantage = -7.0, [0.5]
    write_advantages(launch.run.epoch(1) / "train", trained)
    lines = cli("samples", launch.run.path, "--json", "--worst", "--task", "task/1").splitlines()
    assert [json.loads(line)["advantage"] for line in lines] == [-7, [0.5], None]
    assert "advantage -7" in cli("samples", launch.run.path, "--worst")


def test_the_advantages_of_an_early_release_follow_from_its_rewards(cli, tmp_path):
    launch = new_launch(tmp_path / "run", epochs=1, model=CAUSAL, trainer={"max_group_accuracy": 1})
    advance(launch, 1)
    manifest = launch.run.epoch(1) / "train" / MANIFEST
    write_json(manifest, {key: read_json(manifest)[key] for key in ("id", "published", "inputs", "sizes")})
    lines = cli("samples", launch.run.path, "--json", "--task", "task/1").splitlines()
    # The rewards are 2, 1 and 0.
    assert [json.loads(line)["advantage"] for line in lines] == pytest.approx([1.5**0.5, 0, -(1.5**0.5)])
