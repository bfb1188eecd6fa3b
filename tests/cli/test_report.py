import csv
import io
import json
import sys
from dataclasses import asdict
from html.parser import HTMLParser

import pytest
from fabricate import TEXTS, advance, new_launch, republish
from harness import call
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import pre_tokenizers

from rlx.reporting.charts import Axis
from rlx.reporting.settings import short_label, telling
from rlx.reporting.tokens import open_tokenizer, pieces
from rlx.runs.launch import Outcome
from rlx.runs.metrics import TOTALS
from rlx.runs.publish import discard, write_json
from rlx.runs.timing import TIME, Span
from rlx.trajectory import Completion

FORMULA = '=HYPERLINK("x");<i>'


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """One finished, one that failed half-way, one with no evaluation, and one never launched."""
    folder = tmp_path_factory.mktemp("runs")
    causal = {"architecture": "llama"}
    done = new_launch(folder / "done", epochs=3, model=causal)
    advance(done, 3)
    done.decide(Outcome("completed"))
    for stage, right in zip(done.graph.evaluations, (1, 4, 9, 6), strict=True):
        sums = {"samples": 10, "tasks": 10, "accuracy": right, "_accuracy_squares": right}
        for unit in stage.units:
            republish(done, unit, TOTALS, {"greedy/": sums})
    # Two shards hold a GPU each for half an hour, and training holds eight for a quarter.
    for unit in done.graph.named("sample")[0].units:
        republish(done, unit, TIME, asdict(Span(0, 600, 2400, 60, 1, False, 0)))
    republish(done, *done.graph.named("train")[0].units, TIME, asdict(Span(2400, 2700, 3600, 60, 8, True, 0)))

    failed = new_launch(folder / "failed", epochs=3, model=causal | {"name": FORMULA}, trainer={"lr": 0.5})
    advance(failed, 1)
    failed.decide(Outcome("failed", "a reason"))
    blind = new_launch(folder / "blind", epochs=3, model=causal, eval={"tasks": 0})
    advance(blind, 2)
    waiting = new_launch(folder / "waiting", epochs=3, model=causal, seed=1)
    discard(waiting.path)
    for launch in (done, failed):
        launch.closed.touch()
    (folder / "mlflow.db").touch()
    write_json(folder / "newer/run.json", {"format_version": 99})
    return folder


def test_scores_errors_gpu_hours_and_differences(cli, runs):
    done, failed, blind, waiting = json.loads(cli("report", runs, "--json"))
    assert [(each["state"], each["epochs_trained"]) for each in (done, failed, blind, waiting)] == [
        *(("completed", 3), ("failed", 1), ("running", 2), ("pending", 0))
    ]
    assert done["scores"]["greedy"] == {
        moment: {"epoch": epoch, "accuracy": p, "stderr": pytest.approx((p * (1 - p) / 19) ** 0.5)}
        for moment, epoch, p in (("first", 0, 0.1), ("best", 2, 0.9), ("last", 3, 0.6))
    }
    assert (done["gpu_hours"], blind["scores"], waiting["scores"]) == (3, {}, {})
    assert failed["settings"] == {"model.name": FORMULA, "trainer.lr": 0.5, "eval.tasks": None, "seed": 0}
    table = cli("report", *runs.glob("[!.n]*"))
    assert "10.0 ± 6.9 @0  90.0 ± 6.9 @2  60.0 ± 11.2 @3" in table and "\x1b" not in table


def test_a_csv_holds_no_formula(cli, runs):
    done, failed, blind, _ = csv.DictReader(io.StringIO(cli("report", runs, "--csv")))
    assert (done["best_accuracy"], done["best_epoch"], blind["best_accuracy"]) == ("0.9", "2", "")
    assert failed["model.name"] == f"'{FORMULA}"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, text):
        self.texts.append(text)


def test_the_page_stands_alone_keeps_text_as_text_and_needs_no_torch(runs, tmp_path):
    program = (
        "import sys; from rlx.cli.main import main; main(); assert not {'torch', 'mlflow'} & set(sys.modules)"
    )
    call([sys.executable, "-c", program, "report", runs, "--html", tmp_path / "page.html"])
    page = Page((tmp_path / "page.html").read_text())
    assert not {"script", "link", "img", "i"} & set(page.tags) and not {"src", "href"} & page.attributes
    assert {"polyline", "polygon", "rect"} <= set(page.tags)
    assert {FORMULA, "<b>asked</b>", TEXTS[2], ascii(TEXTS[0])[1:-1]} <= set(page.texts)
    assert "train of epoch 1: waited 5.0 min, took 15 min, of which 60 s loading" in page.texts


def test_mistaken_paths(cli, runs, tmp_path):
    assert "is not a run directory" in cli.refusal("report", runs, tmp_path / "typo")
    assert "Upgrade rlx" in cli.refusal("report", runs / "newer")
    assert "Cannot write" in cli.refusal("report", runs, "--html", tmp_path)


def test_a_choice_stands_for_the_settings_that_follow_from_it():
    sweep = [
        {"model.path": f"hub/{model}", "model.name": model, "seed": seed, "name": f"{model}{seed}"}
        for model in "ab"
        for seed in (0, 1)
    ]
    assert telling(sweep) == ["model.name", "seed"]


def test_a_short_label_keeps_keys_that_would_clash():
    label = "trainer=ppo trainer.lr=1 trainer.value.lr=2 +model.prompt.system='Be brief.'"
    assert short_label(label) == "ppo trainer.lr=1 trainer.value.lr=2 system='Be brief.'"
    assert short_label("") == ""


@given(st.lists(st.floats(-1e30, 1e30, allow_subnormal=False), min_size=1, max_size=3))
def test_an_axis_holds_its_values(values):
    axis = Axis.around(values, 200)
    assert all(0 <= axis.at(value) <= 200 for value in values) and 2 <= len(axis.ticks()) <= 9


def test_tokens_of_a_bare_vocabulary_keep_their_steps_and_whole_characters(tmp_path):
    vocabulary = {letter: place for place, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    write_json(tmp_path / "vocab.json", vocabulary)
    write_json(tmp_path / "tokenizer_config.json", {"added_tokens_decoder": {"300": {"content": "<|end|>"}}})
    # "a é", the end, and half a character.
    tokens = [*(vocabulary[letter] for letter in "aĠÃ©"), 300, vocabulary["Ã"]]
    found = pieces(
        open_tokenizer(tmp_path),
        Completion(tokens=tokens, step_map=[2, 0, 9, 4, 5, 5]),
        block_size=4,
        start=2,
    )
    assert [each.text for each in found] == ["a", " ", "é", "<|end|>", "\ufffd"]
    assert [(each.step, each.step_in_block) for each in found] == [(2, 2), (1, 1), (5, 3), (4, 2), (4, 2)]
