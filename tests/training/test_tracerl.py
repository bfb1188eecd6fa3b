"""TraceRL's rows and loss for both kinds of attention, against one whole forward pass for each row."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from models.specimens import PAD, lively_model, stock_model
from training.epochs import DECODING, GRPO, first_gradient, graded, settings, train
from training.ranks import save
from training.rows import trace_rows, with_pads

from rlx import Completion, load_policy
from rlx.training.trainer import Trainer
from rlx.world import World


def slow_loss(model, start, trajectories, cfg, only=None):
    """The epoch's loss, for groups that are not constant. `only` keeps some responses' terms."""
    longest = max(len(each.completion.tokens) for each in trajectories)
    row_losses, response_losses = [], []
    for each in trajectories:
        rewards = np.array([other.grade.reward for other in trajectories if other.task == each.task])
        advantage = (each.grade.reward - rewards.mean()) / rewards.std()
        rows = list(trace_rows(model, each, cfg))
        with torch.no_grad():
            old_rows = rows if start is model else list(trace_rows(start, each, cfg))
        terms = []
        for new, old in zip(rows, old_rows, strict=True):
            d = new.scores - old.scores.detach()
            gain = torch.minimum(d.exp() * advantage, d.exp().clamp(1 - cfg.clip, 1 + cfg.clip) * advantage)
            penalty = cfg.kl_coef * ((-d).exp() - 1 + d)
            loss = (
                (penalty - gain).sum() / longest if model.own_type == "sdar" else penalty.sum() - gain.mean()
            )
            row_losses.append(loss * (only is None or each in only))
            terms.append(penalty - gain)
        if terms:
            response_losses.append(torch.cat(terms))
    if cfg.average_over == "tokens":
        return torch.cat(response_losses).mean()
    if cfg.average_over == "sequences":
        return torch.stack([losses.mean() for losses in response_losses]).mean()
    return torch.stack(row_losses).mean()


@pytest.fixture(scope="module", params=["sdar", "Dream", "llada"])
def folder(request, tmp_path_factory):
    return lively_model(tmp_path_factory.mktemp("model"), request.param)


@pytest.mark.parametrize(
    ("fields", "budget"),
    [
        ({}, 8192),
        ({"shrink": 2, "post_num": 0}, 1),
        ({"shrink": 3, "post_num": 1}, 60),
        ({"shrink": 8, "post_num": 2, "average_over": "tokens"}, 8192),
        ({"shrink": 2, "post_num": 1, "average_over": "sequences"}, 60),
    ],
)
def test_the_gradient_is_that_of_the_rows(folder, tmp_path, fields, budget):
    trajectories = with_pads(graded(folder, [[1, 0, 0], [0.2, 0.9, 0.4]]))
    cfg, stock = settings({"micro_batch_tokens": budget}, max_grad_norm=0, **fields), stock_model(folder)
    trainer = Trainer(folder, cfg, World(), "float32")
    metrics = train(trainer, trajectories)
    loss = slow_loss(stock, stock, trajectories, cfg)
    loss.backward()
    expected = {name: weight.grad for name, weight in stock.named_parameters()}
    torch.testing.assert_close(first_gradient(trainer, tmp_path / "state"), expected, atol=1e-5, rtol=1e-4)
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-6)


def test_later_steps_are_clipped_and_penalised_against_the_epochs_start(folder, tmp_path):
    trajectories = with_pads(graded(folder, [[1, 0, 0, 3]]))
    cfg = settings(steps_per_epoch=2, lr=0.02, kl_coef=0.3, max_grad_norm=0, shrink=2, post_num=2)
    trainer, stock, start = Trainer(folder, cfg, World(), "float32"), stock_model(folder), stock_model(folder)
    assert train(trainer, trajectories)["clip_fraction"] > 0
    optimizer = torch.optim.AdamW(stock.parameters(), cfg.lr, eps=cfg.adam_epsilon, weight_decay=0)
    for first in (0, 2):
        (2 * slow_loss(stock, start, trajectories, cfg, only=trajectories[first : first + 2])).backward()
        optimizer.step()
        optimizer.zero_grad()
    save(trainer, tmp_path)
    trained = load_policy(tmp_path / "weights", device="cpu").network.state_dict()
    torch.testing.assert_close(trained, stock.state_dict(), atol=5e-5, rtol=0)


@pytest.mark.parametrize("passes", [1, 2])
def test_the_samplers_logprobs_give_the_same_update_with_no_pass_for_old_ones(folder, passes):
    trajectories = graded(folder, [[1, 0, 0, 3]])

    def updated(source, shift=0.0):
        cfg = settings(
            steps_per_epoch=2, passes=passes, lr=0.02, kl_coef=0.3, post_num=0, old_logprobs=source
        )
        trainer, with_gradient = Trainer(folder, cfg, World(), "float32"), []
        trainer._network.register_forward_hook(lambda *_: with_gradient.append(torch.is_grad_enabled()))
        shifted = [
            replace(each, completion=replace(done, logprobs=[logprob + shift for logprob in done.logprobs]))
            for each in trajectories
            for done in [each.completion]
        ]
        return train(trainer, shifted), trainer._network.state_dict(), all(with_gradient)

    expected, found = updated("trainer"), updated("sampler")
    assert found[0] == pytest.approx(expected[0], rel=1e-3, abs=1e-5) and found[0]["clip_fraction"] > 0
    torch.testing.assert_close(found[1], expected[1], atol=5e-5, rtol=0)
    assert (expected[2], found[2]) == (False, True)
    # The first step measures the gap, and the later ones do not water it down.
    assert updated("sampler", shift=0.1)[0]["logprob_gap"] == pytest.approx(0.1, abs=1e-4)


@pytest.mark.parametrize("fields", [{}, GRPO | {"steps_per_epoch": 2}, {"shrink": 4}, {"masking": "coupled"}])
def test_the_gap_is_rounding_whatever_the_rows_unless_a_cache_is_stale(folder, fields):
    def gap(trajectories, decoding):
        cfg = settings(max_logprob_gap=1e-4, mask_times_per_sample=1, **fields)
        return train(Trainer(folder, cfg, World(), "float32"), trajectories, decoding=decoding)["logprob_gap"]

    exact, policy = graded(folder, [[1, 0]]), load_policy(folder)
    assert gap(exact, DECODING) < 1e-5
    # On some CPUs that gap is exactly 0, as it would be if nothing were compared.
    nudged = [
        replace(each, completion=replace(done, logprobs=[logprob - 5e-5 for logprob in done.logprobs]))
        for each in exact
        for done in [each.completion]
    ]
    assert gap(nudged, DECODING) == pytest.approx(5e-5, abs=1e-5)
    cached = replace(DECODING, use_cache=True, horizon=0)
    completions = policy.generate([each.prompt_ids for each in exact], cached)
    stale = gap(
        [replace(each, completion=done) for each, done in zip(exact, completions, strict=True)], cached
    )
    assert stale > 1e-2 if policy.checkpoint.family.has_canvas else stale < 1e-5


def test_an_epoch_with_nothing_to_score_takes_no_step(folder):
    lone_pad = Completion(tokens=[PAD], logprobs=[-1.0], step_map=[1], stop_reason="stop")
    trajectories = [replace(each, completion=lone_pad) for each in graded(folder, [[1, 0]])]
    assert train(Trainer(folder, settings(post_num=0), World(), "float32"), trajectories)["steps"] == 0


def test_a_responses_rows_are_spread_over_passes_within_the_budget(tmp_path):
    folder, sizes = lively_model(tmp_path, "llada"), []
    trainer = Trainer(folder, settings({"micro_batch_tokens": 40}), World(), "float32")
    embedding = trainer._engine.forward.model.embed_tokens
    embedding.register_forward_hook(lambda _, ids, __: sizes.append(ids[0].numel()))
    trajectories = graded(folder, [[1, 0]])
    train(trainer, trajectories)
    assert max(sizes) <= 40
    assert sum(sizes) == (6 + 12) * sum(len(set(each.completion.step_map)) for each in trajectories)
