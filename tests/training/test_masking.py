"""Random and coupled masks for both kinds of attention, against one whole forward pass for each row."""

import random

import numpy as np
import pytest
import torch
from models.specimens import PAD, lively_model, stock_model
from training.epochs import DECODING, first_gradient, graded, method_of, settings, train
from training.rows import block_row, canvas_row, canvas_trainable, gradients, with_pads

from rlx import Completion
from rlx.algorithms.groups import form_groups
from rlx.algorithms.method import Method
from rlx.models.families.block_diffusion import BlockDiffusion
from rlx.models.families.full_attention import FullAttention
from rlx.training.trainer import Trainer
from rlx.trajectory import Trajectory
from rlx.world import World


def views_of(completions, cfg, family, seed=0):
    responses = [
        Trajectory(task=0, task_id="", sample=0, prompt_ids=[1], completion=each) for each in completions
    ]
    return [views for _, _, views in Method(cfg, family, [PAD]).views(responses, DECODING, seed)]


@pytest.mark.parametrize("architecture", ["sdar", "Dream", "llada"])
@pytest.mark.parametrize(("masking", "post_num", "budget"), [("random", None, 8192), ("coupled", 1, 40)])
def test_the_gradient_is_that_of_the_masked_rows(tmp_path, architecture, masking, post_num, budget):
    folder = lively_model(tmp_path / "model", architecture, layers=2)
    trajectories, stock = with_pads(graded(folder, [[1, 0, 0], [0.2, 0.9]])), stock_model(folder)
    fields = {"masking": masking, "post_num": post_num, "mask_times_per_sample": 2, "max_grad_norm": 0}
    cfg = settings({"micro_batch_tokens": budget}, **fields)
    trainer = Trainer(folder, cfg, World(), "float32")
    # Only which tokens the masks hide is taken from rlx.
    groups = form_groups(trajectories, cfg)
    random.Random(1).shuffle(groups)
    responses = [member for group in groups for member in group.members]
    examples = trainer.measure(method_of(trainer).views(responses, DECODING, seed=1), DECODING)
    longest, losses = max(len(each.completion.tokens) for each in trajectories), []
    for example in examples:
        (view,) = example.views.values()
        each, hidden = responses[example.response], set(view.hidden)
        rewards = np.array([other.grade.reward for other in trajectories if other.task == each.task])
        advantage = (each.grade.reward - rewards.mean()) / rewards.std()
        response = each.completion.tokens + each.completion.tail_tokens
        if architecture == "sdar":
            masked = [i for i in range(len(each.completion.tokens)) if i in hidden]
            _, logprobs = block_row(stock, each.prompt_ids, response, hidden, masked, cfg)
        else:
            scored = [i for i in canvas_trainable(each.completion, cfg) if i in hidden]
            logprobs = canvas_row(stock, each.prompt_ids, response, hidden, scored)
        gains = (logprobs - logprobs.detach()).exp() * advantage
        losses.append(-gains.sum() / longest if architecture == "sdar" else -gains.mean())
    loss = torch.stack(losses).mean()
    assert train(trainer, trajectories)["loss"] == pytest.approx(loss.item(), abs=1e-6)
    ours = first_gradient(trainer, tmp_path / "state")
    torch.testing.assert_close(ours, gradients(stock, loss), atol=1e-5, rtol=1e-4)


def long_response(tail=()):
    steps = list(range(1000 + len(tail)))
    return Completion(
        tokens=[7] * 1000, step_map=steps[:1000], tail_tokens=[*tail], tail_step_map=steps[1000:]
    )


def test_under_full_attention_each_mask_has_its_own_rate():
    cfg = settings(masking="random", lower_p=0.2, upper_p=0.6, mask_times_per_sample=100)
    (views,) = views_of([long_response()], cfg, FullAttention())
    rates = [len(view.scored) / 1000 for view in views]
    assert len(rates) == 100
    assert np.quantile(rates, [0, 0.25, 0.5, 0.75, 1]) == pytest.approx([0.2, 0.3, 0.4, 0.5, 0.6], abs=0.05)


def test_a_block_model_gets_one_mask_at_the_middle_rate_for_each_response_and_seed():
    cfg, masks = settings(masking="random", lower_p=0.2, upper_p=0.6), []
    for seed, response in ((0, 0), (0, 0), (0, 1), (1, 0)):
        (view,) = views_of([long_response()] * 2, cfg, BlockDiffusion(), seed)[response]
        assert len(view.scored) == pytest.approx(400, abs=50)
        masks.append(tuple(view.scored))
    assert masks[0] == masks[1]
    assert len(set(masks)) == 3


def test_coupled_masks_score_every_token_once_and_never_show_excess_pads():
    cfg = settings(masking="coupled", mask_times_per_sample=3, post_num=2)
    response = long_response(tail=[PAD, 9, PAD, PAD, PAD])
    ((first, second),) = views_of([response], cfg, BlockDiffusion())
    assert sorted([*first.scored, *second.scored]) == list(range(1000))
    assert set(first.hidden) ^ set(second.hidden) == set(range(1005))
    (views,) = views_of([response], cfg, FullAttention())
    assert len(views) == 6
    for first, second in zip(views[::2], views[1::2], strict=True):
        assert sorted([*first.scored, *second.scored]) == [*range(1001), 1002]
        assert set(first.hidden) & set(second.hidden) == {1001, 1003, 1004}
