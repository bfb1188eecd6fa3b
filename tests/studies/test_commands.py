"""eval, fork, generate, export and clean, on real runs whose stages run in this process."""

import json
import shutil
import tarfile
from statistics import fmean

import pytest
from harness import SMALL, weights
from inprocess import context, metric, start, trajectories
from mlflow import MlflowClient
from needs import ROOT

import rlx
from rlx.cli import sweep
from rlx.config.compose import compose
from rlx.config.derived import compose_over, for_evaluation
from rlx.data.table import TaskTable
from rlx.launchers.ending import complete
from rlx.runs.directory import Run
from rlx.runs.evaluations import evaluations
from rlx.runs.launch import Launch, Outcome
from rlx.runs.publish import hidden_beside
from rlx.stages.walk import walk
from rlx.tracking.store import store_uri
from rlx.tracking.tracker import Tracker

pytestmark = pytest.mark.xdist_group("studies")

BASE = [*SMALL, "launcher=local", "launcher.filesystem_wait_s=0", "rollout.tasks=2", "rollout.shards=1"]
BASE += ["decoding.max_new_tokens=8", "checkpoint.keep.every=1", "eval.tasks=3"]


def run_here(launch, show=None):
    with context(launch) as ranks:
        walk(ranks)
    return complete(launch)


@pytest.fixture(autouse=True)
def _in_process(monkeypatch, request):
    monkeypatch.setattr(sweep, "run_here", run_here)
    if "every_view" not in request.node.name:
        monkeypatch.setattr(Tracker, "flush", lambda self: None)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Shared, since MLflow is slow to make a store."""
    return tmp_path_factory.mktemp("studies")


def trained(home, name, *settings):
    launch = start(compose([*BASE, f"name={name}", *settings]), home)
    assert run_here(launch).state == "completed"
    return launch


@pytest.fixture(scope="module")
def parent(home):
    return trained(home, "parent", "model=sdar")


def latest(path):
    return Launch.latest(Run.open(path))


def drawn(launch, epoch):
    return [(item.task_id, item.completion.tokens) for item in trajectories(launch, epoch, "eval_grade")]


def test_an_evaluation_repeats_the_runs_own_and_reaches_every_view(parent, home, cli):
    run = parent.run
    before = {file: file.read_bytes() for file in run.path.glob("epochs/**/_manifest.json")}
    cli("eval", run.path, "--epoch", "1")
    (again,) = evaluations(run)
    assert drawn(again.launch, 0) == drawn(parent, 1) != drawn(parent, 2)
    assert not again.launch.run.kept_models.exists() and not again.launch.run.final.exists()

    # The variant's own strategy must not undo these.
    words = ("eval", run.path, "decoding.strategy=low_confidence_static", "decoding.steps_per_block=1,4")
    assert "tokens a step" in cli(*words)
    records = [each for each in json.loads((run.path / "scores.json").read_text()) if "evaluation" in each]
    assert [each["epoch"] for each in records] == [1, 1, 2, 2]
    fast, slow = (each["metrics"]["tokens_per_step"] for each in records[2:])
    assert fast > 2 and slow == 1
    cli(*words)
    assert [each.launch.number for each in evaluations(run)] == [1, 1, 1]
    assert before == {file: file.read_bytes() for file in run.path.glob("epochs/**/_manifest.json")}

    client = MlflowClient(store_uri(None, home))
    tracked = json.loads((run.path / "tracking.json").read_text())["run_id"]
    assert len(client.search_runs([client.get_run(tracked).info.experiment_id])) == 1
    assert [each.step for each in client.get_metric_history(tracked, "eval/unchanged/static/accuracy")] == [1]
    assert "unchanged/dynamic" in cli("report", run.path, "--html", home / "page.html")
    assert "Accuracy against tokens a step at epoch 2" in (home / "page.html").read_text()
    assert "trains nothing" in cli.refusal("resume", again.launch.run.path, "epochs=1")


def test_an_evaluation_resumes_after_its_epoch_is_pruned(home, cli, monkeypatch):
    run = trained(home, "pruned", "model=qwen", "eval.tasks=0").run
    with monkeypatch.context() as patch:
        patch.setattr(
            sweep, "run_here", lambda launch, show: launch.closed.touch() or Outcome("failed", "killed")
        )
        assert "killed" in cli.refusal("eval", run.path, "--epoch", "1", "eval.tasks=2")
    (hidden_beside(run.weights(2))).mkdir()
    assert (
        "epochs/0001/weights" in cli("clean", run.path, "--weights", "--dry-run") and run.weights(1).exists()
    )
    assert "--weights would free" in cli("clean", run.path) and not list(run.epoch(2).glob(".*"))
    cli("clean", run.path, "--weights")
    assert "It has those of 0, 2" in cli.refusal("eval", run.path, "--epoch", "1")
    cli("resume", *(run.path / "evaluations").iterdir())
    assert [each.origin.epoch for each in evaluations(run)] == [1]
    cli("resume", run.path, "epochs=3")
    assert run.trained() == [1, 2, 3]


def test_a_file_that_was_trained_on_is_scored_on_its_held_out_part_alone(home, cli):
    rows = "question,answer\n" + "".join(f"What is {n}?,{n}\n" for n in range(30))
    for name, text in {"own": rows, "copy": rows, "other": rows.replace("What", "Which")}.items():
        (home / f"{name}.csv").write_text(text)
    data = ["dataset=custom", "eval.tasks=null", "decoding.max_new_tokens=2"]
    launch = trained(home, "file", "model=qwen", "epochs=1", *data, f"dataset.path={home}/own.csv")
    (home / "own.csv").unlink()
    cli("eval", launch.run.path)
    cli("eval", launch.run.path, "dataset=custom", f"dataset.path={home}/copy.csv,{home}/other.csv")
    asked = [[task for task, _ in drawn(each.launch, 0)] for each in evaluations(launch.run)]
    assert asked[0] == asked[1] == [task for task, _ in drawn(launch, 1)]
    assert len(asked[0]) < len(asked[2]) == 30


@pytest.mark.parametrize(
    "settings",
    [
        ["model=sdar", "trainer=tracerl_value"],
        ["model=smollm-block", "trainer=tracerl", "trainer.lora.rank=2"],
        ["model=qwen", "trainer=magrpo"],
    ],
    ids=["value", "converted-lora", "team"],
)
def test_an_unchanged_fork_is_its_parent_going_on(home, cli, settings, request, monkeypatch):
    name = request.node.callspec.id
    run = trained(home, name, *settings, "epochs=1").run
    with monkeypatch.context() as patch:
        patch.setattr(sweep, "run_here", lambda launch, show: launch.closed.touch() or Outcome("cancelled"))
        cli.refusal("fork", run.path, f"name={name}-fork")
    cli("resume", run.path, "epochs=2", "checkpoint.keep.every=null", "checkpoint.keep.best=0")
    assert not run.weights(1).exists() and not run.state(1).exists()
    cli("resume", home / f"{name}-fork")
    fork = latest(home / f"{name}-fork")
    assert weights(fork.run.weights(1)) == weights(run.weights(2))
    assert metric(fork, "train/loss") == metric(latest(run.path), "train/loss")[1:]
    assert not fork.run.kept_model("optimizer").exists()
    assert f"forked from {name} at epoch 1, with its optimiser's state" in cli(
        "report", run.path, fork.run.path
    )

    cli("export", fork.run.path, target := home / "exports" / name)
    expected = cli("generate", fork.run.path, "3 1 2")
    shutil.rmtree(run.path), shutil.rmtree(fork.run.path)
    assert cli("generate", target / fork.cfg.agents()[-1].folder, "3 1 2") == expected


def test_forks_make_a_table_over_seeds_against_a_baseline(home, cli):
    (reward := home / "coin.py").write_text(
        "def coin(prompt, completion, prompt_ids, completion_ids, **row):\n    return completion_ids[0] % 2\n"
    )
    own = ["reward=python", f"reward.function={reward}:coin", "model=qwen", "epochs=1", "eval.tasks=8"]
    parents = [trained(home, f"seed{seed}", *own, f"seed={seed}").run.path for seed in (0, 1)]
    reward.unlink()
    study = home / "study"
    cli(
        "fork",
        *parents,
        "--epoch",
        "0",
        "trainer.lr=1e-4,0.3",
        f"runs_dir={study}",
        f"tracking.uri='{store_uri(None, home)}'",
    )
    base, other = json.loads(cli("report", study, "--seeds", "--baseline", "trainer.lr=1e-4", "--json"))
    assert (base["seeds"], base["difference"], base["settings"]) == ([0, 1], None, {"trainer.lr": 1e-4})
    for row in (base, other):
        last = [metric(latest(study / name), "eval/greedy/accuracy")[-1] for name in row["runs"]]
        assert row["mean"] == pytest.approx(fmean(last))
    assert other["difference"] == pytest.approx(other["mean"] - base["mean"])
    assert other["interval"][0] < other["difference"] < other["interval"][1]
    assert "with a new optimiser" in cli("report", study, "--latex", "--baseline", "trainer.lr=0.3")


def test_a_choice_replaces_the_runs_own_and_keeps_what_the_user_changed():
    cfg = compose(["model=qwen", "trainer=dapo", "trainer.lr=0.5", "dataset=mbpp", "trainer.lora.rank=4"])
    typed = ["trainer=gspo", "dataset=gsm8k"]
    assert compose_over(cfg, typed) == compose(
        ["model=qwen", "trainer.lr=0.5", "trainer.lora.rank=4", *typed]
    )
    assert compose_over(cfg, []) == cfg
    assert for_evaluation(cfg, ["decoding.temperature=0.7"]).eval_decodings()["greedy"].temperature == 0.7


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["eval", "trainer.lr=1"], "use `rlx fork`"),
        (["fork", "model=qwen"], "would replace the run's model"),
        (["fork", "trainer=magrpo"], "other agents"),
        (["eval", "decoding.treshold=1"], "Did you mean decoding.threshold"),
        (["eval", "eval.tasks=0"], "nothing to evaluate"),
        (["eval", "--epoch", "9"], "It has those of 0, 1, 2"),
        (["eval", "--epoch", "first"], "is not an epoch"),
        (["generate", "two", "words"], "Put the text in quotes"),
        (["export", "."], "not an empty folder"),
    ],
)
def test_mistakes(parent, cli, words, message):
    assert message in cli.refusal(words[0], parent.run.path, *words[1:])


def test_chat_asks_as_the_run_did_and_shows_the_masks(parent, home, cli):
    policy, item = rlx.load_policy(parent.run.final), trajectories(parent, 2, "eval_grade")[1]
    question = TaskTable(parent.run.tasks("eval")).take([item.task])[0].question
    static, drafts = parent.cfg.eval_decodings()[item.variant], []
    assert static.top_k == 1 and policy.usage.encode(policy.tokenizer, question) == item.prompt_ids
    assert policy.chat(question, static, watch=drafts.append) == item.text
    assert policy.chat([{"role": "user", "content": question}], static) == item.text
    assert "░" in drafts[0] and len(drafts) >= len(item.completion.tokens)
    changes = ["decoding.top_k=1", "decoding.strategy=low_confidence_static"]
    assert cli("generate", parent.run.path, question, *changes) == item.text + "\n"
    for text in ("text", ["text"], [{"role": "user", "content": "text"}], [1, 2]):
        with pytest.raises(rlx.RlxError, match=r"policy\.chat"):
            policy.generate(text)
    with pytest.raises(rlx.RlxError, match="one list of messages"):
        policy.chat(["one", "two"])

    shutil.copytree(parent.run.final, bare := home / "exports" / "bare")
    assert rlx.load_policy(bare).usage.prompt.format == "chatml"
    cli("export", parent.run.path, target := home / "exports" / "best", "--epoch", "best")
    card = (target / "README.md").read_text()
    assert "`tracerl`" in card and "With no validation set" in card and str(home) not in card


def test_a_run_of_the_first_release_is_evaluated_and_forked(home, cli):
    with tarfile.open(ROOT / "tests/runs/format-1.tar.xz") as archive:
        archive.extractall(home, filter="data")
    run, here = Run.open(home / "format-1"), ["launcher=local", "launcher.filesystem_wait_s=0"]
    cli("eval", run.path, *here)
    (again,) = evaluations(run)
    assert [task for task, _ in drawn(again.launch, 0)] == [task for task, _ in drawn(Launch.latest(run), 1)]
    cli("fork", run.path, *here, "epochs=1", "name=from-format-1")
    _, fork = json.loads(
        cli("report", run.path, home / "from-format-1", "--baseline", "fork.epoch=null", "--json")
    )
    assert fork["difference"] is not None and "with its optimiser's state" in fork["notes"][-1]


def test_generate_decodes_with_the_runs_own_copy_of_a_strategy(home):
    (rule := home / "rule.py").write_text("def last(block):\n    return [len(block.entropy) - 1]\n")
    own = ["model=sdar", "epochs=1", "eval.tasks=0", f"decoding.strategy={rule}:last"]
    final = trained(
        home, "own-rule", *own, "eval.variants.static=null", "eval.variants.dynamic=null"
    ).run.final
    expected = rlx.load_policy(final).generate([[1, 2, 3, 4]])
    assert expected[0].step_map[:4] == [4, 3, 2, 1]
    rule.unlink()
    assert rlx.load_policy(final).generate([[1, 2, 3, 4]]) == expected
