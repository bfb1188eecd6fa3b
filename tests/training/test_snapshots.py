"""Progress that the first format saved in the middle of an update, in each of its four layouts."""

import base64

import pytest
from models.specimens import lively_model, read_files
from training.epochs import graded, settings, stored, train
from training.ranks import save

from rlx import RlxError
from rlx.training.loop import StepLoop
from rlx.training.trainer import Trainer
from rlx.world import World


def first_format(snapshot, finished=()):
    return StepLoop({"finished": list(finished), "snapshot": snapshot})


def test_a_policy_update_goes_on_with_its_old_log_probabilities(tmp_path):
    start, cfg = lively_model(tmp_path / "start", layers=1), settings(steps_per_epoch=2, lr=0.02)
    trainer, trajectories, stops = Trainer(start, cfg, World(), "float32"), graded(start, [[1, 0]]), []

    def keep(loop):
        save(trainer, tmp_path / "stop")
        stops.append(stored(loop))

    expected = train(trainer, trajectories, whole := StepLoop(may_stop=keep))
    save(trainer, tmp_path / "end")
    totals = {name.removeprefix("token/"): total for name, total in stops[-1]["totals"].items()}
    # That format had no entropy, so the epoch's is that of the step that was left.
    entropy = whole.totals["token/entropy"] - totals.pop("entropy")
    expected["entropy"] = pytest.approx(entropy / len(trajectories[1].completion.tokens))
    old = stops[-1]["scores"]["old"]
    # The second response's float32 scores, by its number.
    assert len(base64.b64decode(old["1"])) == 4 * len(trajectories[1].completion.tokens)
    loop = first_format({"outline": [7, 8, 9], "done": 2, "totals": totals, "scores": {"old": old}})
    resumed = Trainer(tmp_path / "stop/weights", cfg, World(), "float32")
    resumed.load_state(tmp_path / "stop/state")
    assert train(resumed, trajectories, loop) == expected
    assert expected["kl"] > 0
    save(resumed, tmp_path / "resumed")
    assert read_files(tmp_path / "resumed/weights") == read_files(tmp_path / "end/weights")


@pytest.mark.parametrize(
    ("snapshot", "totals"),
    [
        (
            {"plan": [1, 3, 9], "step": 2, "totals": {"loss": 4.0, "0/margin": 1.0}},
            {"loss": 4, "0/margin": 1},
        ),
        ({"steps": [[1.0, 0.5, 10], [2.0, 0.25, 12]]}, {"loss": 3, "grad_norm": 0.75, "tokens": 22}),
        ({"steps": 2.0, "loss": 1.5, "accuracy": 0.25}, {}),
    ],
    ids=["pairs", "sft", "warm start"],
)
def test_other_updates_skip_the_steps_that_they_had_taken(snapshot, totals):
    loop = StepLoop(stored(first_format(snapshot)))
    assert (list(loop.steps("abc")), loop.totals) == (["c"], totals | {"steps": 2})


def test_finished_agents_are_not_trained_again():
    loop = first_format(None, finished=[{"loss": 1.0}])
    results = loop.each(["aux", "main"], lambda agent: ({"agent": agent}, []))
    assert [each.metrics for each in results] == [{"loss": 1.0}, {"agent": "main"}]


def test_a_later_format_is_refused():
    with pytest.raises(RlxError, match="unknown format"):
        StepLoop({"format_version": 3, "finished": []})
