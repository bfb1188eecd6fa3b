import json
import re

import pytest
from fabricate import TEXTS, advance, new_launch

from rlx.runs.publish import discard


@pytest.fixture(scope="module")
def stale(tmp_path_factory):
    """Epochs 1 to 4 are drawn by weights 0, 0, 1 and 2. The last is sampled, but half graded."""
    launch = new_launch(tmp_path_factory.mktemp("runs") / "run", epochs=4, rollout={"staleness": 1})
    advance(launch, 3)
    advance(
        launch, 4, skip=lambda unit: unit.stage.name != "sample" and unit.path != "epochs/0004/grade/0000"
    )
    return launch.run.path


def found(cli, run, key, *flags):
    return [json.loads(line)[key] for line in cli("samples", run, "--json", *flags).splitlines()]


def test_the_latest_epoch_comes_best_or_worst_first_and_ungraded_last(cli, stale):
    assert set(found(cli, stale, "epoch")) == {4}
    assert found(cli, stale, "reward") == [2, 1, 0, None, None, None]
    assert found(cli, stale, "reward", "--worst", "--limit=4") == [0, 1, 2, None]
    assert cli("samples", stale).count("not graded") == 2


@pytest.mark.parametrize(
    ("flags", "epochs"),
    [
        ("--epoch=2", [2] * 6),
        ("--version=0", [1] * 6 + [2] * 6),
        ("--version=1", [3] * 6),
        ("--task=task/1", [1, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4]),
        ("--task=task/1 --version=0 --epoch=1", [1] * 3),
        ("--eval", [3] * 6),
        ("--eval --epoch=0", [0] * 6),
        ("--eval --version=1", [1] * 6),
    ],
)
def test_filters(cli, stale, flags, epochs):
    assert sorted(found(cli, stale, "epoch", *flags.split())) == epochs


def test_completions_stay_text_on_a_terminal_and_exact_in_json(cli, stale, monkeypatch):
    assert found(cli, stale, "completion", "--worst", "--limit=3") == TEXTS
    assert cli("samples", stale, "--json").isascii()
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    coloured = cli("samples", stale)
    shown = re.sub("\x1b\\[[0-9;]*m", "", coloured)
    assert shown != coloured and shown.replace("\n", "").isprintable()
    assert (
        r"| \x1b[2J\x1b]0;title\x07\x9b\u202e" in shown and "| =1+1\n             | [bold]é[/bold]" in shown
    )


def test_what_is_not_there_is_explained(cli, stale, tmp_path):
    assert "only of epochs 1 to 4" in cli.refusal("samples", stale, "--epoch=9")
    assert "epoch 3 and weights 0" in cli.refusal("samples", stale, "--epoch=3", "--version=0")
    assert "of task 'other'" in cli.refusal("samples", stale, "--task=other")
    assert "at least 1" in cli.refusal("samples", stale, "--limit=0")
    launch = new_launch(tmp_path / "run")
    advance(launch, 0)
    assert "Try --eval" in cli.refusal("samples", launch.run.path)
    discard(launch.path)
    assert "has not been launched" in cli.refusal("samples", launch.run.path)
