import math

import pytest
import torch
from models.specimens import MASK, edit_config, lively_model, read_weights, stock_model
from safetensors.torch import save_file
from training.epochs import settings
from training.pairings import assert_gradient, assert_resumes_anywhere, sampled_pairs, save_all

from rlx import RlxError
from rlx.algorithms.reward_model import fit, reward_model_settings, score
from rlx.models.tokenizer import load_tokenizer
from rlx.training.loop import StepLoop
from rlx.training.preference_config import PreferenceConfig, RewardModelConfig
from rlx.training.trainer import Trainer
from rlx.trajectory import Completion, Grade, Trajectory
from rlx.world import World

NAMES = ["aux", "main"]


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    return lively_model(tmp_path_factory.mktemp("start"), "llama", layers=1)


@pytest.fixture(scope="module")
def pairs(start):
    return sampled_pairs([start, start], 3)


def new_model(folder, **fields):
    preferences = PreferenceConfig(reward_model=RewardModelConfig(**fields))
    cfg = reward_model_settings(settings(method="rlhf", max_grad_norm=0, preferences=preferences))
    frozen = preferences.reward_model.freeze_backbone
    return Trainer(folder, cfg, World(), "float32", scalar_head=True, freeze_backbone=frozen)


def train(model, pairs, loop=None):
    tokenizer = load_tokenizer(model.checkpoint.folder)
    return fit(model, tokenizer, NAMES, pairs, model.cfg.preferences, loop or StepLoop(), seed=0)


def played(pairs):
    """Task n has pair n's winner as its action 0, and the loser as its action 1."""
    return [
        Trajectory(
            task=task,
            task_id=str(task),
            sample=sample,
            agent=agent,
            prompt_ids=[],
            completion=Completion(tokens=[1]),
            prompt=choice.prompt,
            text=text,
            grade=Grade(reward=7, correct=True, verdict="passed"),
        )
        for task, pair in enumerate(pairs)
        for agent, choice in enumerate(pair.choices)
        for sample, text in enumerate([choice.winner_text, choice.loser_text])
    ]


def slow_score(model, head, ids):
    """The head on the stock backbone's output for the token after `ids`."""
    if model.own_type == "llama":
        return model.model(torch.tensor([ids])).last_hidden_state[0, -1] @ head[0]
    if model.own_type == "sdar":
        tokens = ids + [MASK] * (4 - len(ids) % 4)
        blocks = torch.arange(len(tokens)) // 4
    else:
        tokens, blocks = [*ids, MASK], torch.zeros(len(ids) + 1)
    mask = torch.where(blocks[None, :] <= blocks[:, None], 0.0, -torch.inf)[None, None]
    hidden = model.model(torch.tensor([tokens]), attention_mask=mask).last_hidden_state[0]
    return hidden[len(ids) - (model.own_type == "Dream")] @ head[0]


@pytest.mark.parametrize("architecture", ["llama", "sdar", "llada", "Dream"])
def test_scores_loss_and_gradient_come_from_the_whole_joint_text(tmp_path, pairs, architecture):
    source = lively_model(tmp_path / "source", architecture, layers=1)
    save_all([new_model(source)], tmp_path / "zero")
    folder, head = tmp_path / "zero/0/weights", torch.randn(1, 32, generator=torch.Generator().manual_seed(0))
    save_file(read_weights(folder) | {"value_head.weight": head}, folder / "model.safetensors")
    model, stock, tokenizer = new_model(folder, batch_size=3), stock_model(source), load_tokenizer(source)

    head.requires_grad_()
    expected = torch.zeros(3, 2)
    for task, pair in enumerate(pairs):
        aux, main = pair.choices
        for sample, side in enumerate(["winner_text", "loser_text"]):
            text = (
                f"[aux prompt]\n{aux.prompt}\n[aux response]\n{getattr(aux, side)}\n"
                f"[main prompt]\n{main.prompt}\n[main response]\n{getattr(main, side)}\n"
            )
            expected[task, sample] = slow_score(stock, head, tokenizer.encode(text))
    given = played(pairs)[::-1]
    scored = score(model, tokenizer, NAMES, given)
    wanted = [expected[each.task, each.sample].item() for each in given]
    assert [each.grade.reward for each in scored] == pytest.approx(wanted, abs=1e-4)
    assert all(each.grade.correct for each in scored) and all(each.grade.reward == 7 for each in given)

    metrics = train(model, pairs)
    loss = -(expected[:, 0] - expected[:, 1]).sigmoid().log().mean()
    loss.backward()
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert_gradient(model, stock, tmp_path / "gradient", **{"value_head.weight": head.grad})


def test_a_head_alone_learns_to_rank_and_overrules_a_failed_grader(start, pairs):
    model = new_model(start, lr=0.05, batch_size=2, passes=5, freeze_backbone=True)
    totals = []
    metrics = train(model, pairs, StepLoop(may_stop=lambda loop: totals.append(dict(loop.totals))))
    # The first step's two pairs are ties.
    assert totals[0]["loss"] == pytest.approx(2 * math.log(2))
    assert (metrics["steps"], metrics["pairs"]) == (10, 15)
    given = played(pairs)
    given[0].grade = Grade(reward=0, correct=False, verdict="grader_error")
    grades = [each.grade for each in score(model, load_tokenizer(start), NAMES, given)]
    assert all(won.reward > lost.reward for won, lost in zip(grades[::2], grades[1::2], strict=True))
    assert (grades[0].verdict, grades[0].reward) == ("wrong", grades[2].reward)


def test_without_pairs_every_score_is_zero(start, pairs):
    model = new_model(start)
    metrics = train(model, [])
    assert metrics["steps"] == 0
    assert {each.grade.reward for each in score(model, load_tokenizer(start), NAMES, played(pairs))} == {0}


def test_text_beyond_the_context_is_refused_not_cut(tmp_path, pairs):
    edit_config(lively_model(tmp_path, "llama", layers=1), max_position_embeddings=64)
    with pytest.raises(RlxError, match="can read 63"):
        train(new_model(tmp_path), pairs)


def test_fitting_resumes_bit_for_bit(tmp_path, start, pairs):
    assert_resumes_anywhere(
        tmp_path,
        [start],
        lambda folder: new_model(folder, lr=1e-3, batch_size=2, passes=2),
        lambda models, loop: train(models[0], pairs, loop),
    )
