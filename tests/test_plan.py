from hypothesis import given
from hypothesis import strategies as st

from rlx.config.convert import from_values
from rlx.launchers.window import count_queueing, next_window
from rlx.plan import Graph, Stage, Unit, plan
from rlx.stages.tasks import draw
from rlx.tree import split_evenly


def graph(epochs, every=2, warm_start=0, shards=2):
    evaluation = {"every": every, "variants": {"greedy": {"temperature": 0}}}
    settings = {
        "epochs": epochs,
        "eval": evaluation,
        "warm_start": {"steps": warm_start},
        "rollout": {"shards": shards},
    }
    return plan(from_values(settings))


def test_the_graph_of_a_short_run():
    edges = {
        f"{stage.name} {stage.epoch}": [
            f"{need.name} {need.epoch}" for need in stage.needs if need.name != "prepare"
        ]
        for stage in graph(epochs=1, warm_start=5).stages
    }
    assert edges == {
        "prepare 0": [],
        "train 0": [],
        "eval_sample 0": ["train 0"],
        "eval_grade 0": ["eval_sample 0"],
        "sample 1": ["train 0"],
        "grade 1": ["sample 1"],
        "train 1": ["train 0", "grade 1"],
        "eval_sample 1": ["train 1"],
        "eval_grade 1": ["eval_sample 1"],
    }


def test_evaluation_comes_first_last_and_every_so_often():
    assert [stage.epoch for stage in graph(epochs=7, every=3).named("eval_grade")] == [0, 3, 6, 7]
    assert [stage.name for stage in graph(epochs=0).stages] == ["prepare", "eval_sample", "eval_grade"]


def test_an_output_whose_readers_have_finished_is_not_made_again():
    done = {"prepare", "epochs/0000/eval_grade/0000", "epochs/0000/eval_grade/0001", "epochs/0001/train"}
    done |= {"epochs/0002/grade/0000"}
    left = [unit.path for unit in graph(epochs=2).pending(lambda unit: unit.path in done)]
    assert left[:3] == ["epochs/0002/sample/0001", "epochs/0002/grade/0001", "epochs/0002/train"]


def test_a_stage_that_nothing_waits_for_still_runs():
    stages = graph(epochs=1).stages
    extra = Stage("merge", 1, needs=(next(stage for stage in stages if stage.name == "sample"),))
    published = {unit for stage in stages for unit in stage.units}
    assert Graph([*stages, extra]).pending(published.__contains__) == extra.units


def test_a_long_run_plans_without_recursion():
    assert Unit(Stage("train", 5000)) in graph(epochs=5000, every=1000).pending(lambda unit: False)


def test_queueing_is_counted_along_the_longest_chain():
    pending = graph(epochs=2, every=1).pending(lambda unit: False)
    # prepare, three stages an epoch, the last evaluation's two, and the monitor.
    assert count_queueing(pending, epochs=4, budget=100) == (1 + 6 + 2 + 1, len(pending) + 1)
    assert count_queueing(pending, epochs=4, budget=3) == (2 * len(pending), 2 * len(pending))


@given(st.integers(1, 60), st.integers(1, 20), st.integers(0, 5))
def test_epochs_go_through_the_tasks_before_any_comes_again(available, wanted, seed):
    each = min(wanted, available)
    epochs = [draw(available, wanted, seed, epoch).tolist() for epoch in range(1, available // each + 2)]
    assert all(len(set(tasks)) == each for tasks in epochs)
    first_pass = [task for tasks in epochs[:-1] for task in tasks]
    assert len(set(first_pass)) == len(first_pass) > available - each


@given(st.integers(0, 40), st.integers(1, 9))
def test_shards_cover_the_tasks_evenly(count, parts):
    shards = split_evenly(list(range(count)), parts)
    assert [task for shard in shards for task in shard] == list(range(count))
    assert len(shards) == parts and max(map(len, shards)) - min(map(len, shards)) <= 1


@given(st.integers(0, 3), st.integers(1, 4), st.sampled_from(["rl", "rlhf"]))
def test_staleness_loosens_one_edge_and_every_window_keeps_the_samplers_ahead(staleness, window, method):
    settings = {"epochs": 9, "rollout": {"staleness": staleness}, "trainer": {"method": method}}
    stages = plan(from_values(settings)).stages
    assert all(stages.index(need) < place for place, stage in enumerate(stages) for need in stage.needs)
    for stage in (stage for stage in stages if stage.name == "sample"):
        waits_for = [need.epoch for need in stage.needs if need.name == "train"]
        assert waits_for == [epoch for epoch in [stage.epoch - 1 - staleness] if epoch > 0]
    first = {unit.stage for unit in next_window([stage.units[0] for stage in stages], window, room=99)}
    assert {Stage("train", window), Stage("grade", window + staleness)} <= first
    assert Stage("train", window + 1) not in first
