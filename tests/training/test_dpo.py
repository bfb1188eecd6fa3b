import math
from dataclasses import replace

import pytest
import torch
from models.specimens import lively_model, slow_logprobs, stock_model
from training.epochs import DECODING, settings
from training.pairings import assert_gradient, assert_resumes_anywhere, sampled_pairs, save_all

from rlx import RlxError
from rlx.algorithms import ranking
from rlx.algorithms.dpo import update_dpo
from rlx.algorithms.pairs import Pair
from rlx.algorithms.replay import replayed
from rlx.models.tokenizer import load_tokenizer
from rlx.training.loop import StepLoop
from rlx.training.preference_config import PreferenceConfig
from rlx.training.scorer import Scorer
from rlx.training.trainer import Trainer
from rlx.trajectory import Completion
from rlx.world import World


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("dpo")
    return {name: lively_model(root / name, name, layers=1) for name in ("llama", "sdar", "llada", "Dream")}


def new_trainer(folder, steps=1, **preferences):
    fields = {"method": "dpo", "max_grad_norm": 0, "steps_per_epoch": steps}
    # So small that a winner and its loser go through different passes.
    cfg = settings({"micro_batch_tokens": 30}, preferences=PreferenceConfig(**preferences), **fields)
    return Trainer(folder, cfg, World(), "float32")


def run(trainers, pairs, references=None, loop=None):
    scorers = references and [Scorer(each, trainers[0].cfg, World(), "float32") for each in references]
    return update_dpo(
        trainers, pairs, [DECODING] * len(trainers), loop or StepLoop(), seed=0, references=scorers
    )


def moved(start, pairs, folder):
    """Weights one step away from `start`, so that margins against it are not all 0."""
    trainer = new_trainer(start, reference=False)
    run([trainer], pairs)
    save_all([trainer], folder)
    return folder / "0/weights"


def margin(model, prompt, winner, loser, decoding=DECODING):
    won, lost = (slow_logprobs(model, prompt, side, decoding).sum() for side in (winner, loser))
    return won - lost


def test_loss_and_gradient_are_trls(models, tmp_path):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    rows = [
        {"prompt": "2+2=", "chosen": "4", "rejected": "twenty-two"},
        {"prompt": "The capital of Peru is", "chosen": " Lima.", "rejected": " Oslo"},
        {"prompt": "Say hi:", "chosen": " hi there", "rejected": ""},
    ]
    start = models["llama"]
    tokenizer = load_tokenizer(start)
    pairs = [
        Pair.written(
            *row.values(),
            prompt_ids=tokenizer.encode(row["prompt"]),
            chosen_ids=[*tokenizer.encode(row["chosen"]), tokenizer.eos_token_id],
            rejected_ids=[*tokenizer.encode(row["rejected"]), tokenizer.eos_token_id],
        )
        for row in rows
    ]
    policy = moved(start, pairs[:2], tmp_path / "moved")
    trainer = new_trainer(policy, source="dataset", beta=0.3)
    ours = run([trainer], pairs, [start])

    model = stock_model(policy)
    plain = {"use_cpu": True, "bf16": False, "report_to": "none"}
    theirs = DPOTrainer(
        model,
        ref_model=stock_model(start),
        args=DPOConfig(output_dir=str(tmp_path / "trl"), beta=0.3, **plain),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
    )
    loss = theirs.compute_loss(model.train(), theirs.data_collator(list(theirs.train_dataset)))
    loss.backward()
    assert abs(loss.item() - math.log(2)) > 0.05
    assert ours["loss"] == pytest.approx(loss.item(), rel=1e-4)
    for name, their_name in (("margin", "rewards/margins"), ("preference_accuracy", "rewards/accuracies")):
        assert ours[name] == pytest.approx(theirs._metrics["train"][their_name][0], rel=1e-4)
    assert_gradient(trainer, model, tmp_path / "gradient")


@pytest.mark.parametrize(
    ("team", "reference"), [(("llama", "sdar", "llada"), False), (("Dream", "sdar"), True)], ids=str
)
def test_a_mixed_team_descends_the_joint_loss(models, tmp_path, team, reference):
    starts = [models[name] for name in team]
    pairs = sampled_pairs(starts, 3)
    policies = [
        moved(start, [Pair((pairs[0].choices[agent],))], tmp_path / f"moved{agent}") if reference else start
        for agent, start in enumerate(starts)
    ]
    trainers = [new_trainer(policy, reference=reference) for policy in policies]
    metrics = run(trainers, pairs, starts if reference else None)

    stock, margins = [stock_model(policy) for policy in policies], torch.zeros(len(pairs), len(team))
    for agent, start in enumerate(map(stock_model, starts)):
        for number, pair in enumerate(pairs):
            choice = pair.choices[agent]
            sides = choice.prompt_ids, choice.winner, choice.loser
            before = margin(start, *sides).item() if reference else 0
            margins[number, agent] = 0.1 * (margin(stock[agent], *sides) - before)
    loss = -margins.sum(1).sigmoid().log().mean()
    loss.backward()
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert metrics["preference_accuracy"] == pytest.approx((margins.sum(1) > 0).sum().item() / 3)
    for agent, trainer in enumerate(trainers):
        assert metrics[f"{agent}/margin"] == pytest.approx(margins[:, agent].mean().item(), abs=1e-4)
        assert_gradient(trainer, stock[agent], tmp_path / f"gradient{agent}")


@pytest.mark.parametrize(("architecture", "filled"), [("sdar", 5), ("llada", 4)])
def test_text_without_a_trace_is_scored_in_one_random_order(
    models, tmp_path, monkeypatch, architecture, filled
):
    """Another model's winner has no step map, so the loser's own is set aside too."""
    [pair] = sampled_pairs([models[architecture]], 1)
    cut_off = Completion(tokens=[70, 71, 72, 73, 74, 75], step_map=list(range(6)))
    choice = replace(pair.choices[0], winner=Completion(tokens=[60, 61, 0]), loser=cut_off)
    trainer, seen = new_trainer(models[architecture], reference=False), []
    monkeypatch.setattr(
        ranking, "replayed", lambda model, sides, *rest: replayed(model, seen.extend(sides) or sides, *rest)
    )
    metrics = run([trainer], [Pair((choice,))])

    (prompt, winner), (_, loser) = seen
    assert winner.tokens == [60, 61, 0, 0, 0][:filled] and loser.tokens == cut_off.tokens
    assert winner.step_map == loser.step_map[:filled] and loser.step_map != cut_off.step_map
    # The slow version needs the masks that end the cut-off response's block spelt out.
    tail = -(len(prompt) + 6) % 4 if architecture == "sdar" else 0
    loser = replace(loser, tail_tokens=[1] * tail, tail_step_map=[99] * tail)
    if architecture == "sdar":
        # It also reveals by step alone, so earlier blocks must have earlier steps.
        for side in (winner, loser):
            side.step_map = [10 * ((len(prompt) + at) // 4) + step for at, step in enumerate(side.step_map)]
    model = stock_model(models[architecture])
    loss = -(0.1 * margin(model, prompt, winner, loser)).sigmoid().log()
    loss.backward()
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert_gradient(trainer, model, tmp_path / "gradient")


def test_no_pairs_say_so_and_change_nothing(models, tmp_path, caplog):
    trainers = [new_trainer(models["sdar"], reference=False)]
    before = save_all(trainers, tmp_path / "before")
    metrics = run(trainers, [])
    assert metrics == {"loss": 0, "grad_norm": 0, "steps": 0, "pairs": 0}
    assert "no pairs" in caplog.text
    assert save_all(trainers, tmp_path / "after") == before


def test_an_epoch_resumes_bit_for_bit_and_only_on_its_own_pairs(models, tmp_path):
    starts = [models["sdar"], models["llama"]]
    pairs = sampled_pairs(starts, 4)
    # Without its trace, the first agent's orders are random too.
    first = pairs[0].choices[0]
    pairs[0] = Pair((replace(first, winner=Completion(tokens=first.winner.tokens)), pairs[0].choices[1]))
    stops = assert_resumes_anywhere(
        tmp_path,
        starts,
        lambda folder: new_trainer(folder, steps=3),
        lambda trainers, loop: run(trainers, pairs, starts, loop),
    )
    trainers = [new_trainer(start, steps=3) for start in starts]
    with pytest.raises(RlxError, match="other data"):
        run(trainers, pairs[:3], starts, StepLoop(stops[0]))
    with pytest.raises(RlxError, match="for 2 agents, and there are 1"):
        run(trainers[:1], pairs, starts[:1])
