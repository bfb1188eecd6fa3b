import csv
import io
import json
from statistics import fmean, stdev

import numpy as np
import pytest
from fabricate import advance, new_launch, republish
from scipy import stats

from rlx.cli.finding import find_runs
from rlx.config.convert import build
from rlx.reporting.comparison import Summary
from rlx.reporting.latex import escaped
from rlx.reporting.seeds import Study
from rlx.reporting.statistics import paired_difference
from rlx.runs.metrics import TOTALS, scores


def answers(rng, difficulty, seeds, seed_spread, gain):
    """A logistic model, which is not the additive one that the interval assumes."""
    luck = seed_spread * rng.normal(size=(seeds, 1))
    logits = difficulty + gain + 0.5 * rng.normal(size=difficulty.shape) + luck
    return (rng.random(logits.shape) < 1 / (1 + np.exp(-logits))).astype(float)


@pytest.mark.parametrize(("seeds", "tasks"), [(2, 30), (3, 300), (5, 100)])
@pytest.mark.parametrize("seed_spread", [0, 0.15, 0.5])
def test_the_interval_covers_the_true_difference(seeds, tasks, seed_spread):
    rng, spread = np.random.default_rng(0), np.hypot(np.hypot(1.5, 0.5), seed_spread)
    truth = stats.norm(0.4, spread).expect(stats.logistic.cdf) - 0.5
    found = []
    for _ in range(600):
        difficulty = 1.5 * rng.normal(size=tasks)
        found.append(paired_difference(*(answers(rng, difficulty, seeds, seed_spread, g) for g in (0.4, 0))))
    assert 0.93 <= fmean(each.interval[0] <= truth <= each.interval[1] for each in found) <= 0.995
    # Coverage is not bought with width.
    widest = {2: 3, 3: 1.7, 5: 1.4}[seeds] * 2 * 1.96 * stdev(each.mean for each in found)
    assert np.median([each.interval[1] - each.interval[0] for each in found]) < widest


def test_one_seed_gives_the_paired_t_interval_and_equal_tasks_give_welchs():
    ours, theirs = np.random.default_rng(0).random((2, 1, 40))
    found = paired_difference(ours, theirs)
    assert found.interval == pytest.approx(tuple(stats.ttest_rel(ours[0], theirs[0]).confidence_interval()))
    assert not found.counts_seeds
    ours, theirs = [0.5, 0.56, 0.61], [0.4, 0.41, 0.43, 0.47]
    found = paired_difference(*(np.outer(side, np.ones(9)) for side in (ours, theirs)))
    assert found.interval == pytest.approx(
        tuple(stats.ttest_ind(ours, theirs, equal_var=False).confidence_interval())
    )


def test_rows_gather_seeds_and_leave_out_repeats_and_stragglers(tmp_path, cli):
    for name, lr, seed, through, accuracy in [
        *(("a", 0.1, 0, 2, 0.2), ("b", 0.1, 1, 2, 0.4), ("c", 0.1, 2, 2, 0.9)),
        *(("again", 0.1, 2, 2, 0.9), ("late", 0.1, 3, 1, 0.0), ("other", 0.2, 0, 2, 0.7)),
    ]:
        launch = new_launch(
            tmp_path / name, epochs=2, seed=seed, trainer={"lr": lr}, model={"architecture": "llama"}
        )
        advance(launch, through, accuracy={2: accuracy})
    three, one = json.loads(cli("report", tmp_path, "--seeds", "--json"))
    assert (three["seeds"], three["settings"], one["stderr"]) == ([0, 1, 2], {"trainer.lr": 0.1}, None)
    assert (three["mean"], three["stderr"]) == pytest.approx((0.5, stats.sem([0.2, 0.4, 0.9])))
    table = cli("report", tmp_path, "--seeds", "--html", tmp_path / "page.html")
    assert "50.0 ± 20.8" in table and "again repeats seed 2" in table and "leaves out seed 3" in table
    assert "<polygon" in (tmp_path / "page.html").read_text()
    assert r"0.1 & 3 & $50.0 \pm 20.8$ \\" in cli("report", tmp_path, "--latex")
    lines = csv.DictReader(io.StringIO(cli("report", tmp_path, "--seeds", "--csv")))
    assert [line["seeds"] for line in lines] == ["3", "1"]
    assert "They have 0.1, 0.2" in cli.refusal("report", tmp_path, "--baseline", "trainer.lr=3")
    assert "names no setting" in cli.refusal("report", tmp_path, "--baseline", "grpo")


@pytest.mark.parametrize(
    ("dataset", "name", "best", "chosen_on"),
    [
        ({}, "validation", 1, "validation/greedy"),
        ({}, "more", 2, None),
        ({"eval_split": "dev[:9]"}, "test", 2, "greedy"),
    ],
)
def test_the_best_epoch_is_chosen_on_validation(tmp_path, cli, dataset, name, best, chosen_on):
    launch = new_launch(
        tmp_path / "run", epochs=3, dataset=dataset, eval={"datasets": {name: {"name": "toy"}}}
    )
    advance(launch, 3)
    for stage, main, further in zip(launch.graph.evaluations, (1, 4, 9, 6), (1, 8, 2, 3), strict=True):
        sums = {"greedy/": main, f"{name}/greedy/": further}
        for unit in stage.units:
            republish(launch, unit, TOTALS, {key: {"samples": 10, "accuracy": sums[key]} for key in sums})
    (record,) = json.loads(cli("report", tmp_path, "--json"))
    assert (record["scores"]["greedy"]["best"]["epoch"], record["best_chosen_on"]) == (best, chosen_on)
    assert record["scores"][f"{name}/greedy"]["best"]["epoch"] == (best if chosen_on else 1)
    assert ("With no validation set" in cli("report", tmp_path)) == (chosen_on is None)
    guide = scores(launch.run, launch.graph, launch.cfg)
    assert max(guide, key=guide.get) == best


def test_text_stays_text_in_latex():
    assert escaped("[a_b] 5% & \\input{x}\n$") == r"{[}a\_b] 5\% \& \textbackslash{}input\{x\} \$"


def test_a_plug_in_is_named_without_its_folder(tmp_path, cli):
    for name in ("first", "second"):
        advance(new_launch(tmp_path / name, epochs=1, trainer={"loss": f"/home/me/own.py:{name}"}), 1)
    assert "\nown.py:first & 1 & $50.0$" in cli("report", tmp_path, "--latex")
    study = Study(
        [Summary(run, build(run.settings()), "") for run in find_runs([tmp_path])],
        ["trainer.loss=own.py:second"],
    )
    assert list(map(study.label, study.baselines)) == ["trainer.loss=own.py:second"]
