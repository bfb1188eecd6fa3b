"""Stale samples, the frozen reference, sequence ratios and teams, against slow losses on stock models."""

from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
import pytest
import torch
from models.specimens import later_version, lively_model, stock_model
from training.epochs import DECODING, GRPO, first_gradient, graded, settings, train, update
from training.ranks import save
from training.rows import gradients, response_scores

from rlx import RlxError, load_policy
from rlx.training.scorer import Scorer
from rlx.training.trainer import Trainer
from rlx.trajectory import Grade
from rlx.world import World


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    @cache
    def make(architecture):
        """A model, and a later version of it."""
        root = tmp_path_factory.mktemp(architecture)
        old = lively_model(root / "old", architecture)
        return old, later_version(old, root / "new")

    return make


def advantages_of(trajectories):
    rewards = np.array([each.grade.reward for each in trajectories])
    return (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-4)


@pytest.mark.parametrize(
    ("architecture", "fields"),
    [
        ("llama", {}),
        ("sdar", {"lag_cap_mode": "clamp"}),
        ("sdar", {"shrink": 2}),
        ("Dream", {"post_num": 0}),
        ("llada", {"shrink": 2, "post_num": 1}),
    ],
)
def test_stale_tokens_are_weighted_by_how_the_policy_has_moved(models, tmp_path, architecture, fields):
    old, new = models(architecture)
    trajectories = [
        replace(each, versions=[2] * len(each.completion.tokens)) for each in graded(old, [[1, 0, 3]])
    ]
    fields = GRPO | fields | {"lag_cap": 1.3, "max_grad_norm": 0, "max_logprob_gap": 1e-3}
    cfg = settings({"micro_batch_tokens": 40}, **fields)
    trainer, behaviour = Trainer(new, cfg, World(), "float32"), None
    if not cfg.replays_exactly(trainer.checkpoint.family, DECODING):
        with pytest.raises(ValueError, match="weights that drew them"):
            train(trainer, trajectories, epoch=5)
        behaviour = Scorer(old, cfg, World(), "float32")
    assert (behaviour is None) == ("shrink" not in fields)
    metrics = train(trainer, trajectories, epoch=5, behaviour=behaviour)

    stock, drew, losses, capped = stock_model(new), stock_model(old), [], []
    for each, advantage in zip(trajectories, advantages_of(trajectories), strict=True):
        logprobs = response_scores(stock, each, cfg)
        w = (logprobs - response_scores(drew, each, cfg)).detach().exp()
        capped += (w > 1.3).tolist()
        w = w.clamp(max=1.3) if cfg.lag_cap_mode == "clamp" else w * (w <= 1.3)
        losses.append(-(w * (logprobs - logprobs.detach()).exp() * advantage).mean())
    expected = gradients(stock, torch.stack(losses).mean())
    torch.testing.assert_close(first_gradient(trainer, tmp_path / "state"), expected, atol=2e-5, rtol=1e-4)
    assert 0 < metrics["capped_fraction"] == pytest.approx(np.mean(capped))
    assert metrics["staleness"] == 2


@pytest.mark.parametrize("fields", [{}, {"steps_per_epoch": 2}, {"masking": "random"}])
def test_fresh_samples_from_other_weights_stop_the_run(models, fields):
    old, new = models("sdar")
    trajectories = [replace(each, versions=[4]) for each in graded(old, [[1, 0]])]
    trainer = Trainer(new, settings(max_logprob_gap=0.05, **fields), World(), "float32")
    with pytest.raises(RlxError, match=r"raise trainer\.max_logprob_gap"):
        train(trainer, trajectories, epoch=5)


def test_a_stale_sampler_is_checked_against_the_weights_that_it_should_have_had(models):
    old, new = models("llama")
    trajectories = [replace(each, versions=[0]) for each in graded(old, [[1, 0]])]
    cfg = settings(max_logprob_gap=1e-3, **GRPO)
    trainer = Trainer(new, cfg, World(), "float32")
    with pytest.raises(RlxError, match=r"raise trainer\.max_logprob_gap"):
        train(trainer, trajectories, epoch=2, behaviour=Scorer(new, cfg, World(), "float32"))
    metrics = train(trainer, trajectories, epoch=2, behaviour=Scorer(old, cfg, World(), "float32"))
    assert metrics["logprob_gap"] > 0.01


@pytest.mark.parametrize("architecture", ["sdar", "llada"])
def test_a_sequence_ratio_spans_all_the_passes_of_a_response(models, tmp_path, architecture):
    folder, _ = models(architecture)
    trajectories = graded(folder, [[1, 0, 0, 3, 0, 2]])
    fields = GRPO | {"ratio": "sequence", "clip": 0.02, "steps_per_epoch": 2, "max_grad_norm": 0, "shrink": 2}
    cfg = settings({"micro_batch_tokens": 1}, lr=3e-3, **fields)
    trainer, stock = Trainer(folder, cfg, World(), "float32"), stock_model(folder)
    assert 0 < train(trainer, trajectories)["clip_fraction"] < 0.45
    old = [response_scores(stock, each, cfg).detach() for each in trajectories]
    advantages = advantages_of(trajectories)
    optimizer = torch.optim.AdamW(stock.parameters(), cfg.lr, eps=cfg.adam_epsilon, weight_decay=0)
    for step in ((0, 1, 2), (3, 4, 5)):
        gains = []
        for i in step:
            ratio = (response_scores(stock, trajectories[i], cfg) - old[i]).mean().exp()
            gains.append(torch.minimum(ratio * advantages[i], ratio.clamp(0.98, 1.02) * advantages[i]))
        gradients(stock, -torch.stack(gains).mean())
        optimizer.step()
    save(trainer, tmp_path)
    trained = load_policy(tmp_path / "weights", device="cpu").network.state_dict()
    torch.testing.assert_close(trained, stock.state_dict(), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("architecture", "baseline", "scale"),
    [("llama", "mean", "population_std"), ("sdar", "leave_one_out", "none"), ("llada", "max", "none")],
)
def test_an_agent_follows_its_crossed_and_penalised_returns(models, tmp_path, architecture, baseline, scale):
    frozen, folder = models(architecture)
    # Three completions at the root, and two after joint action 5, in which this agent played its third.
    own = graded(folder, [[0, 0, 0], [0, 0]])
    root, child = np.array([[1, 0, 2], [0, 3, 1], [2, 2, 0]]), np.array([[4, 0], [2, 6]])
    trajectories = []
    for turn, parent, table, completions in ((0, None, root, own[:3]), (1, 5, child, own[3:])):
        for joint, samples in enumerate(product(range(len(table)), repeat=2)):
            grade = Grade(reward=float(table[samples]), correct=False, verdict="wrong")
            place = {"task": 0, "turn": turn, "parent": parent, "joint": joint, "grade": grade}
            trajectories += [replace(completions[i], agent=agent, **place) for agent, i in enumerate(samples)]
    fields = {"baseline": baseline, "advantage_scale": scale, "average_over": "nodes", "clip": None}
    fields |= {"reference_kl_coef": 0.5, "reference_kl_in": "returns", "discount": 0.9, "max_grad_norm": 0}
    cfg = settings({"micro_batch_tokens": 40}, **GRPO | fields)
    trainer = Trainer(folder, cfg, World(), "float32")
    train(trainer, trajectories, agent=1, reference=Scorer(frozen, cfg, World(), "float32"))

    stock, reference, losses = stock_model(folder), stock_model(frozen), []
    for completions, sums in ((own[:3], [3, 5, 3 + 0.9 * 3]), (own[3:], [6, 6])):
        logprobs = [response_scores(stock, each, cfg) for each in completions]
        gaps = [
            response_scores(reference, each, cfg) - x for each, x in zip(completions, logprobs, strict=True)
        ]
        v = torch.tensor(sums) - 0.5 * torch.stack([(d.exp() - d - 1).sum() for d in gaps]).detach()
        # The second node's rewards are equal, so its differences in KL keep their own size.
        advantages = {
            "mean": (v - v.mean()) / (v.std(correction=0) if len(set(sums)) > 1 else 1),
            "leave_one_out": v - (v.sum() - v) / (len(v) - 1),
            "max": v - v.max(),
        }[baseline]
        losses.append(-(advantages * torch.stack([x.sum() for x in logprobs])).mean())
    ours, expected = first_gradient(trainer, tmp_path / "state"), gradients(stock, torch.stack(losses).mean())
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("scale", ["population_std", "sample_std", "batch_std", "none"])
def test_a_slight_kl_penalty_stays_slight_in_a_group_of_equal_rewards(models, scale):
    frozen, folder = models("llama")
    fields = {"advantage_scale": scale, "reference_kl_coef": 1e-4, "reference_kl_in": "returns"}
    cfg, trajectories = settings(**GRPO | fields), graded(folder, [[1, 1, 1]])
    trainer, reference = Trainer(folder, cfg, World(), "float32"), Scorer(frozen, cfg, World(), "float32")
    _, advantages = update(trainer, trajectories, reference=reference)
    now, before = stock_model(folder), stock_model(frozen)
    gaps = [response_scores(before, each, cfg) - response_scores(now, each, cfg) for each in trajectories]
    penalties = 1e-4 * np.array([(d.exp() - d - 1).sum().item() for d in gaps])
    assert [advantage for _, advantage in advantages] == pytest.approx(penalties.mean() - penalties, rel=1e-2)
