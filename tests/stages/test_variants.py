"""Every kind of graph, on the real stages. Each must give the same bits however often it is stopped."""

import json
from collections import Counter

import pytest
from harness import SMALL, setting, weights
from inprocess import metric, results, trajectories, walk_through

import rlx
from rlx.config.compose import compose
from rlx.errors import RlxError
from rlx.estimates.disk import estimate_disk
from rlx.estimates.sizes import model_sizes
from rlx.runs.launch import Outcome
from rlx.runs.metrics import score_records
from rlx.runs.timing import spans, time_metrics

pytestmark = pytest.mark.xdist_group("variants")

BASE = [*SMALL, "launcher=local", "launcher.filesystem_wait_s=0", "model.prompt.format=raw", "eval.tasks=0"]
BASE += ["rollout.tasks=2", "rollout.shards=1", "rollout.group_size=2", "decoding.max_new_tokens=4"]
BLOCKS_OF_4 = ["decoding.block_size=4", "decoding.steps_per_block=4"]
MIXED = ["+team.agents.aux.preset=smollm", "+team.agents.aux.model.prompt.format=raw"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("variants")


@pytest.fixture
def run(folder, request, cli):
    """Returns the undisturbed launch, having compared it with one that is stopped at every chance."""

    def run(*settings, compare=True):
        name = f"{request.node.originalname[-40:]}-{len(list(folder.iterdir()))}"
        launch = walk_through(compose([*BASE, *settings, f"name={name}"]), folder)
        if compare:
            stopped = walk_through(compose([*BASE, *settings, f"name={name}-stopped"]), folder, warned=True)
            assert stopped.number > 2
            assert results(stopped) == results(launch)
        check_commands(cli, launch)
        return launch

    return run


def check_commands(cli, launch):
    """Every command that reads a run copes with this kind."""
    path, page = launch.run.path, launch.run.path / "report.html"
    launch.decide(Outcome("completed"))
    assert "completed" in cli("status", path) and "completed" in cli("report", path, "--html", page)
    if not any(stage.kind == "sample" for stage in launch.graph.stages):
        assert "draw none" in cli.refusal("samples", path) and "No samples are stored" in page.read_text()
        return
    records = [json.loads(line) for line in cli("samples", path, "--json").splitlines()]
    shown = cli("samples", path, "--limit=999")
    assert {each["agent"] for each in records} == {agent.name for agent in launch.cfg.agents()}
    assert shown.count("  completion | ") == len(records)
    assert shown.count("  feedback   | ") == sum(bool(each["feedback"]) for each in records)
    assert ("  judge      | chunk 1: " in shown) == launch.cfg.reward.process.enabled
    diffuses = any(agent.model.family.is_diffusion for agent in launch.cfg.agents())
    assert ('title="step ' in page.read_text()) == diffuses


def data(folder, name, rows):
    (folder / name).write_text("\n".join(map(json.dumps, rows)))
    return "dataset=custom", setting("dataset.path", folder / name)


def test_stale_epochs_sample_from_exactly_the_weights_that_far_back(run):
    stale = ["rollout.staleness=2", "epochs=5", "checkpoint.every=2", "checkpoint.keep.best=0"]
    launch = run("model=dream", *BLOCKS_OF_4, *stale)
    drawn_by = [
        {version for item in trajectories(launch, epoch, "grade") for version in item.versions}
        for epoch in range(1, 6)
    ]
    assert drawn_by == [{0}, {0}, {0}, {1}, {2}]
    assert metric(launch, "train/staleness") == [0, 1, 2, 2, 2]
    # An extension needs those that the next epochs sample from.
    assert [epoch for epoch in range(6) if launch.run.weights(epoch).exists()] == [3, 4, 5]
    # Just before pruning, there was one more checkpoint.
    folders = [*launch.run.path.glob("[ep]*"), launch.run.weights(5), launch.run.state(5)]
    peak = sum(file.stat().st_size for folder in folders for file in folder.rglob("*.safetensors"))
    needed = estimate_disk(launch.cfg, model_sizes(launch.cfg, {}), "local", on_gpu=False)
    assert needed.checkpoints == pytest.approx(peak, rel=0.1)


def test_a_judge_scores_chunks_for_the_value_model(run):
    process = ["reward=process", "reward.process.chunk_tokens=4", "decoding.max_new_tokens=8"]
    launch = run("trainer=tracerl_value", *process, "reward.process.verdicts=2", "rollout.save_every=2")
    judged = trajectories(launch, 2, "judge")
    chunks = [-(-len(item.completion.tokens) // 4) for item in judged]
    assert [len(item.chunk_scores) for item in judged] == chunks
    # A judge with random weights boxes nothing, so every chunk takes the outcome, which is wrong.
    assert all(score < -0.9 for item in judged for score in item.chunk_scores)
    assert metric(launch, "train/judge/verdicts")[1] == 2 * sum(chunks)
    assert metric(launch, "train/judge/unreadable")[1] == 2 * sum(chunks)
    assert all(
        norm > 0 for norm in metric(launch, "train/grad_norm") + metric(launch, "train/value/grad_norm")
    )
    assert (launch.run.state(2) / "value").is_dir()
    assert list(weights(launch.run.final)) == ["model.safetensors"]


def test_lora_keeps_small_checkpoints_and_merges_the_last(run):
    lora = ["trainer.lora.rank=2", "warm_start.steps=2", "trainer.reference_kl_coef=0.1"]
    launch = run("model=smollm", "model.special_tokens=['<tool>']", "model.dtype=float32", *lora)
    assert list(weights(launch.run.weights(2))) == ["adapter_model.safetensors"]
    assert sorted(weights(launch.run.final)) == ["adapter/adapter_model.safetensors", "model.safetensors"]
    decoding = rlx.Decoding(max_new_tokens=3, temperature=0)
    final, adapted, start = (
        rlx.load_policy(path).generate([[5, 6]], decoding)[0].logprobs
        for path in (launch.run.final, launch.run.weights(2), launch.run.source(launch.cfg))
    )
    assert final == pytest.approx(adapted, abs=1e-5) and final != start


def test_a_mixed_team_grows_a_crossed_tree_and_is_evaluated_on_chains(run):
    tree = ["rollout.turns=2", "team.joint=cross", "rollout.tasks=1", "epochs=1"]
    launch = run(
        "trainer=magrpo", *MIXED, *tree, "eval.tasks=2", "eval.samples=2", "eval.variants.static=null"
    )
    first, second = trajectories(launch, 1, "grade"), trajectories(launch, 1, "grade_2")
    assert [(item.joint, item.agent, item.sample) for item in first] == [
        (2 * aux + main, agent, sample)
        for aux in (0, 1)
        for main in (0, 1)
        for agent, sample in enumerate((aux, main))
    ]
    assert Counter(item.parent for item in second) == dict.fromkeys(range(4), 8)
    assert {item.joint for item in second} == set(range(16))
    for item in second:
        (before,) = (each for each in first if (each.joint, each.agent) == (item.parent, item.agent))
        assert item.prompt == f"{before.prompt}\n\n{before.text}\n\n{before.feedback}\n\n"
    assert len(trajectories(launch, 1, "eval_grade_2")) == 2 * 2 * 2
    assert metric(launch, "train/samples") == [4 + 16]
    rewards = [metric(launch, f"eval/dynamic/turn_{turn}/reward")[0] for turn in (1, 2)]
    assert metric(launch, "eval/dynamic/turn_1/return")[0] == pytest.approx(sum(rewards))
    assert metric(launch, "eval/dynamic/reward")[0] == rewards[1]
    for name, family in (("aux", "autoregressive"), ("main", "block_diffusion")):
        assert metric(launch, f"train/{name}/grad_norm")[0] > 0
        assert rlx.load_policy(launch.run.final / name).checkpoint.family.name == family


def test_a_group_that_is_good_enough_gets_no_further_turn(run):
    launch = run("rollout.turns=3", "rollout.stop_above=-1", "epochs=1", compare=False)
    assert metric(launch, "train/samples") == [4] and metric(launch, "train/steps") == [2]
    assert not trajectories(launch, 1, "sample_2") and not trajectories(launch, 1, "grade_3")


def test_an_expert_that_cannot_be_read_is_counted(run, folder):
    rows = [{"question": f"Write f{n}.", "test_list": [f"assert f{n}() == {n}"]} for n in range(12)]
    expert = ["feedback.mode=expert_edits", "rollout.turns=2", "epochs=1"]
    launch = run("model=smollm", *data(folder, "code.jsonl", rows), *expert, compare=False)
    assert metric(launch, "train/expert/unreadable") == metric(launch, "train/expert/asked") == [4]
    assert all("no edits" in item.prompt for item in trajectories(launch, 1, "grade_2"))


def test_iterative_dpo_compares_with_older_weights(run):
    history = ["every=1", "comparator=history", "history=2", "replay=nearest_k"]
    launch = run("trainer=madpo_iter", "epochs=3", *(f"trainer.preferences.{each}" for each in history))
    for epoch, own, rival in ((1, 0, 0), (2, 1, 0), (3, 2, 1)):
        sides = [trajectories(launch, epoch, stage) for stage in ("pair_grade", "rival_grade")]
        assert [{item.versions[0] for item in side} for side in sides] == [{own}, {rival}]
        assert [item.text for item in sides[0]] != [item.text for item in sides[1]]
    assert all(metric(launch, "train/pairs")) and all(metric(launch, "train/aux/grad_norm"))


def test_rlhf_trains_on_a_fresh_reward_model_after_each_collection(run):
    pairs = ["trainer.preferences.tasks=3", "trainer.preferences.reward_model.batch_size=12"]
    launch = run("trainer=marlhf_iter", "epochs=3", *pairs)
    stages = [(1, "pair_grade"), (1, "rival_grade"), (3, "pair_grade"), (3, "grade")]
    first, rivals, second, sampled = ({item.task for item in trajectories(launch, *at)} for at in stages)
    assert first == rivals and (len(first | second), len(sampled)) == (6, 2)
    assert len(metric(launch, "reward_model/loss")) == 2
    assert all(metric(launch, "train/model_reward")) and all(metric(launch, "train/main/grad_norm"))
    assert [epoch for epoch in range(4) if launch.run.reward_weights(epoch).exists()] == [3]


@pytest.mark.parametrize("trainer", ["madpo", "marlhf"])
def test_an_epoch_with_no_pairs_changes_nothing(run, trainer):
    launch = run(f"trainer={trainer}", "reward.jitter=0", "epochs=1", "model.dtype=float32", compare=False)
    assert metric(launch, "train/steps") == [0]
    assert weights(launch.run.final / "aux") == weights(launch.run.source(launch.cfg, "aux"))


def test_a_comparator_may_be_of_another_family(run):
    other = run("model=smollm", "epochs=0", compare=False).run.final
    comparator = ["trainer.preferences.comparator=model", f"trainer.preferences.comparator_paths=['{other}']"]
    launch = run("trainer=dpo", *comparator, "epochs=1", compare=False)
    assert metric(launch, "train/grad_norm")[0] > 0


def test_dpo_learns_from_a_file_of_pairs(run, folder):
    rows = [{"prompt": f"{n}?", "chosen": "yes", "rejected": "no"} for n in range(12)]
    written = ["trainer=dpo", "trainer.preferences.source=dataset", "trainer.lr=1e-2", "epochs=3"]
    launch = run("model=smollm", *data(folder, "pairs.jsonl", rows), *written, compare=False)
    assert metric(launch, "train/preference_accuracy")[-1] == 1


def test_supervised_training_samples_nothing_and_is_scored_on_each_set(run):
    more = ["+dataset@eval.datasets.short=toy", "eval.datasets.short.toy.digits=5", "eval.samples=3"]
    launch = run("trainer=sft", "trainer.lr=1e-2", *more, "eval.tasks=2", "eval.every=2", "rollout.shards=2")
    assert {stage.name for stage in launch.graph.stages} == {"prepare", "train", "eval_sample", "eval_grade"}
    first, last = metric(launch, "train/loss")
    assert last < first
    asked = {(item.dataset, len(item.prompt)) for item in trajectories(launch, 2, "eval_grade")}
    assert asked == {(None, 8), ("short", 6)}
    records = [each for each in score_records(launch.run, launch.cfg, launch.graph) if each["epoch"] == 2]
    assert [(each["dataset"], each["decoding"]["policy"]["top_k"]) for each in records] == [
        (dataset, top_k) for dataset in ("toy", "short") for top_k in (0, 1)
    ]
    assert records[3]["metrics"].keys() >= {"accuracy_stderr", "pass_at_3", "tokens_per_step", "length"}
    assert (records[3]["metrics"]["samples"], records[3]["metrics"]["tasks"]) == (6, 2)

    (stage,) = (stage for stage in launch.graph.named("eval_sample") if stage.epoch == 2)
    found = spans(launch.run, stage)
    tokens = sum(len(item.completion.tokens) for item in trajectories(launch, 2, "eval_sample"))
    assert sum(span.tokens for span in found) == tokens
    assert all(span.ready <= span.started <= span.started + span.loading <= span.ended for span in found)
    assert {key.rpartition("/")[2] for key in time_metrics(stage, found)} == {
        *("queued_s", "loading_s", "working_s", "tokens_per_s")
    }


def test_a_team_without_roles_is_refused_whole_programs(run, folder):
    rows = [{"question": f"Print {n}.", "test_input": [""], "test_output": [str(n)]} for n in range(12)]
    with pytest.raises(RlxError, match="different parts"):
        run("trainer=magrpo", *data(folder, "programs.jsonl", rows))


def test_a_judge_that_answers_nothing_stops_the_run_and_is_asked_again(folder):
    process = [
        "trainer=tracerl_value",
        "reward=process",
        "judge.model.max_prompt_tokens=5",
        "name=unanswered",
    ]
    with pytest.raises(RlxError, match="answered none"):
        walk_through(compose([*BASE, *process]), folder)
    assert [shard.parent.name for shard in sorted(folder.glob("unanswered/epochs/0001/*/0000"))] == [
        "grade",
        "sample",
    ]


def test_a_reward_model_with_too_short_a_context_is_refused(run):
    small = run("model=smollm", "epochs=0", compare=False).run.final
    config = json.loads((small / "config.json").read_text())
    (small / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 64}))
    with pytest.raises(RlxError, match="its context has 64"):
        run("trainer=marlhf", setting("trainer.preferences.reward_model.path", small))
