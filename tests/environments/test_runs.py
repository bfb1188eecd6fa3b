"""Environments in whole runs, on the real stages, and through the controller."""

import json
import math
import shutil
from pathlib import Path
from statistics import fmean, pstdev

import pytest
from harness import SMALL, setting
from inprocess import context, metric, results, start, trajectories, walk_through, with_advantages
from models.specimens import lively_model

from rlx import RlxError, RolloutController, load_policy
from rlx.config.compose import compose
from rlx.config.identity import identity
from rlx.data.table import TaskTable
from rlx.launchers.resume import resume_request
from rlx.launchers.start import begin
from rlx.runs.totals import training_metrics
from rlx.stages.walk import walk
from rlx.tree import episodes_of, grouped

pytestmark = pytest.mark.xdist_group("environments")

GAMES = Path(__file__).with_name("games.py")
BASE = [*SMALL, "launcher=local", "launcher.filesystem_wait_s=0", "epochs=1", "eval.tasks=0"]
BASE += ["rollout.tasks=2", "rollout.shards=1", "rollout.group_size=3", "decoding.max_new_tokens=4"]


def game(name, file=GAMES):
    return "environment=python", setting("environment.factory", f"{file}:{name}")


def returns(episodes):
    return [sum(item.grade.reward for item in turns) for turns in episodes]


def test_returns_are_compared_within_a_group_and_become_the_metrics(tmp_path, cli):
    settings = ["model=sdar", "eval.tasks=2", "eval.samples=2", "trainer.drop_constant_groups=false"]
    settings += ["trainer.min_group_accuracy=0", "trainer.max_group_accuracy=1"]
    launch = walk_through(compose([*BASE, *game("Echo"), *settings]), tmp_path)
    turns = with_advantages(launch, 1)
    episodes = episodes_of(turns)
    for group in grouped(episodes, lambda each: each[0].task).values():
        own = returns(group)
        for each, total in zip(group, own, strict=True):
            assert [item.advantage for item in each] == pytest.approx(
                [(total - fmean(own)) / pstdev(own)] * 3
            )
    assert metric(launch, "train/reward") == pytest.approx([fmean(returns(episodes))])
    for name, value in {"turns": 3, "components/steps": 3, "samples": 6, "ending/done": 6}.items():
        assert metric(launch, f"train/{name}") == [value]
    assert metric(launch, "train/logprob_gap")[0] < 1e-4 < metric(launch, "train/grad_norm")[0]

    # As when the reward fails on a last reply.
    for item in episodes[0]:
        item.grade.verdict = "grader_error"
    assert training_metrics(turns, launch.cfg)["reward"] == pytest.approx(fmean(returns(episodes[1:])))

    variant = launch.cfg.variants()[0]
    before, after = (
        episodes_of(item for item in trajectories(launch, epoch, "eval_grade") if item.variant == variant)
        for epoch in (0, 1)
    )
    assert [each[0].prompt for each in before] == [each[0].prompt for each in after]
    assert metric(launch, f"eval/{variant}/reward")[1] == pytest.approx(fmean(returns(after)))
    assert metric(launch, f"eval/{variant}/pass_at_1")[1] == fmean(total >= 1 for total in returns(after))
    records = [json.loads(line) for line in cli("samples", launch.run.path, "--json").splitlines()]
    assert len(records) == 18 and all(each["feedback"].endswith("!") for each in records)


@pytest.mark.parametrize(
    "settings",
    [
        "model=sdar trainer=tracerl_value trainer.lora.rank=2",
        "model=dream decoding.block_size=4 decoding.steps_per_block=4 environment.grade_last_reply=true",
    ],
)
def test_in_lockstep_a_run_that_is_stopped_at_every_chance_gives_the_same_bits(tmp_path, settings):
    settings = [*BASE, *game("Echo"), "environment.lockstep=true", "rollout.save_every=3", *settings.split()]
    settings += ["+environment.options.turns=2", "+environment.options.delay=0.01"]
    whole = walk_through(compose([*settings, "name=whole"]), tmp_path)
    stopped = walk_through(compose([*settings, "name=stopped"]), tmp_path, warned=True)
    assert stopped.number > 2 and results(stopped) == results(whole)
    assert all(metric(whole, "train/grad_norm"))


def test_a_failed_episode_is_left_out_and_many_fail_the_stage(tmp_path, cli):
    rows = [
        {"question": f"{number}?", "fault": fault} for number, fault in enumerate(["none", "none", "reset"])
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    shutil.copy(GAMES, tmp_path)
    settings = [each for each in BASE if not each.startswith("dataset")]
    settings += ["model=smollm", "dataset=custom", setting("dataset.path", tmp_path / "rows.jsonl")]
    settings += ["dataset@eval.dataset=toy", "rollout.tasks=3", *game("Faulty", tmp_path / "games.py")]
    with pytest.raises(RlxError, match=r"failed in \d of 9 episodes.*no such level"):
        walk_through(compose([*settings, "name=strict"]), tmp_path)
    launch = walk_through(
        compose([*settings, "reward.max_error_share=0.5", "rollout.staleness=1", "epochs=2"]), tmp_path
    )
    turns = with_advantages(launch, 1)
    assert {item.advantage for item in turns if item.ending == "error"} == {None}
    sound = episodes_of(item for item in turns if item.ending == "done")
    assert metric(launch, "train/reward")[0] == pytest.approx(fmean(returns(sound)))
    assert metric(launch, "train/staleness") == [0, 1]
    assert metric(launch, "train/verdict/grader_error") == metric(launch, "train/ending/error") == [3, 3]
    assert "no such level" in cli("samples", launch.run.path, "--limit=99")
    cli("report", launch.run.path, "--html", tmp_path / "report.html")


def test_the_controller_gives_whole_episodes_with_a_mask_on_the_sampled_tokens(tmp_path):
    model = lively_model(tmp_path, "llama")
    settings = ["model=smollm", setting("model.path", model), "decoding.max_new_tokens=5", *game("Faulty")]
    settings += ["rollout.tasks=1", "rollout.group_size=2", "reward.max_error_share=1"]
    with RolloutController(settings) as controller:
        batch = controller.generate_batch([{"question": "?", "fault": fault} for fault in ("none", "reset")])
        controller.update_weights(model)
        (later, _) = controller.generate_batch([{"question": "?", "fault": "none"}])
    assert set(later.versions) == {-1, 1}
    tensors, policy = batch.tensors(), load_policy(model)
    for row, episode in enumerate(batch[:2]):
        prompts, replies = zip(*((turn.prompt_ids, turn.completion) for turn in episode.turns), strict=True)
        scored = [
            each for own in policy.logprobs(prompts, replies, controller.decoding) for each in own.tolist()
        ]
        mask = tensors["loss_mask"][row].bool()
        assert tensors["input_ids"][row][mask].tolist() == [
            token for each in replies for token in each.tokens
        ]
        assert tensors["logprobs"][row][mask].tolist() == pytest.approx(scored, abs=1e-4)
        assert episode.reward == pytest.approx(sum(turn.reward for turn in episode.turns))
        assert (episode.ending, episode.components) == ("done", {"steps": 3})
    assert math.isnan(batch[2].reward) and not tensors["loss_mask"][2:].any()


GUESS = """
import rlx

class Guess:
    def reset(self, row, seed):
        self.secret = int(row["answer"])
        return "Guess my number."

    def step(self, text):
        if text.strip() == str(self.secret):
            return rlx.Step(reward=1.0, done=True)
        return rlx.Step(observation="No. Try again.", metrics={"misses": 1})
"""


def on_file(file, text, source=GUESS):
    file.write_text(text)
    file.with_name("guess.py").write_text(source)
    settings = [each for each in BASE if not each.startswith("dataset")]
    settings += ["model=smollm", "dataset=custom", setting("dataset.path", file), "environment.max_turns=2"]
    return [*settings, *game("Guess", file.with_name("guess.py"))]


def test_rows_need_no_question_where_reset_writes_the_prompt(tmp_path, cli):
    settings = on_file(tmp_path / "rows.jsonl", "\n".join(json.dumps({"answer": n}) for n in range(10)))
    launch = walk_through(compose([*settings, "eval.tasks=1"]), tmp_path)
    assert all("Guess my number." in item.prompt for item in trajectories(launch, 1, "grade"))
    train, held_out = ({task.answer for task in TaskTable(launch.run.tasks(n))} for n in ("train", "eval"))
    assert (len(train), len(held_out), len(train | held_out)) == (9, 1, 10)
    cli("report", launch.run.path, "--html", tmp_path / "report.html")

    with pytest.raises(RlxError, match="it has no question column"):
        start(compose([*settings, "warm_start.steps=1"]), tmp_path)
    (tmp_path / "guess.py").write_text(GUESS.replace('return "Guess my number."', ""))
    with pytest.raises(RlxError, match=r"gave no prompt, and the row has no question.*are answer"):
        start(compose(settings), tmp_path)


@pytest.mark.parametrize(
    ("name", "text", "column"),
    [
        ("a.csv", "answer\n1\n2\n3\n", "answer"),
        ("a.csv", "\ufeffMy levels\r\n\r\nlevel;answer\r\na;1\r\nb;2\r\nc;3\r\n", "answer"),
        ("a.csv", "\nmaze;secret\na;1\nb;2\nc;3\n", "secret"),
        ("a.json", '{"data": [{"answer": "1"}, {"answer": "2"}, {"answer": "3"}]}', "answer"),
    ],
)
def test_every_row_of_a_file_without_questions_is_read(tmp_path, name, text, column):
    run = start(compose(on_file(tmp_path / name, text, GUESS.replace("answer", column))), tmp_path).run
    tasks = [task for table in ("train", "eval") for task in TaskTable(run.tasks(table))]
    assert sorted(task.row[column] for task in tasks) == ["1", "2", "3"]


def test_a_resume_takes_a_corrected_environment_and_plays_the_epoch_again(tmp_path):
    rows = "answer\n1\n2\n3\n"
    # It fails on one of the two training rows, which the trial does not see.
    launch = start(compose([*on_file(tmp_path / "a.csv", rows), "name=probe"]), tmp_path)
    _, last = TaskTable(launch.run.tasks("train"))
    broken = GUESS.replace("        if text", f"        assert self.secret != {last.answer}\n        if text")
    settings = [*on_file(tmp_path / "a.csv", rows, broken), "rollout.shards=2"]
    # Until the other row is played first, and so is saved.
    for seed in range(9):
        launch = start(compose([*settings, f"seed={seed}"]), tmp_path)
        with pytest.raises(RlxError, match="AssertionError"), context(launch) as ctx:
            walk(ctx)
        launch.closed.touch()
        if trajectories(launch, 1, "sample"):
            break
    assert {item.feedback for item in trajectories(launch, 1, "sample")} == {"No. Try again."}

    (tmp_path / "guess.py").write_text(GUESS.replace("int(row", "nonsense(row"))
    assert resume_request(launch.run, []).pins == launch.run.pins
    with pytest.raises(RlxError, match=r"was tried.*nonsense"):
        resume_request(launch.run, [], update_reward=True)
    (tmp_path / "guess.py").write_text(GUESS.replace("No. Try", "Try"))
    with pytest.raises(RlxError, match=r"other settings:(.|\n)*environment.max_turns"):
        resume_request(launch.run, ["environment.max_turns=3"], update_reward=True)
    launch = begin(resume_request(launch.run, [], update_reward=True))
    with context(launch) as ctx:
        walk(ctx)
    assert [item.feedback for item in trajectories(launch, 1, "grade")] == ["Try again."] * 12
    assert list(launch.run.pins.reward_changes[0]["sources"].values()) == [broken]


def test_a_tools_folder_is_no_part_of_the_identity():
    def named(folder):
        cfg = compose([*BASE, "environment=tools", f"environment.tools=[python,{folder}/a.py:add]"])
        return identity(cfg, {"environment.tools.1": "the same text"})

    assert named("/here") == named("/there")
