"""A user's advantage, masking and loss, against autograd on stock models, and the shipped examples."""

import re
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from models.specimens import MASK, PAD, block_logits, canvas_logits, later_version, lively_model, stock_model
from needs import ROOT
from training.epochs import DECODING, GRPO, OWN_METHOD, first_gradient, graded, settings, train, update
from training.rows import gradients, response_scores

import rlx
from rlx.algorithms.trial import try_method
from rlx.models.families.full_attention import FullAttention
from rlx.training.scorer import Scorer
from rlx.training.trainer import Trainer
from rlx.world import World

EXAMPLES = ROOT / "examples/methods"
REINFORCE = f"{Path(__file__).with_name('own_method.py')}:reinforce"
CANVAS, B = DECODING.max_new_tokens, DECODING.block_size


def slow_view(model, prompt, tokens, hidden, scored):
    """Log-probabilities and entropies, from a whole forward pass for each block that is scored."""
    text, rows = tokens + [PAD] * (CANVAS - len(tokens)), {}
    if model.own_type == "sdar":
        blocks = [(len(prompt) + i) // B for i in range(CANVAS)]
        for block in {blocks[i] for i in scored}:
            seen = [MASK if i in hidden and blocks[i] == block else token for i, token in enumerate(text)]
            seen = prompt + seen + [MASK] * (-(len(prompt) + CANVAS) % B)
            logits = block_logits(model, seen, B)[len(prompt) :]
            rows |= {i: logits[i] for i in scored if blocks[i] == block}
    else:
        seen = [MASK if i in hidden else token for i, token in enumerate(text)]
        rows = canvas_logits(model, prompt, seen, DECODING)
    drawn = torch.distributions.Categorical(
        logits=torch.stack([rows[i] for i in scored]) / DECODING.temperature
    )
    return drawn.log_prob(torch.tensor([text[i] for i in scored])), drawn.entropy()


@pytest.mark.parametrize(("architecture", "budget"), [("sdar", 1), ("Dream", 8192), ("llada", 1)])
def test_a_pooled_loss_on_own_views_has_its_exact_gradient(tmp_path, architecture, budget):
    start = lively_model(tmp_path / "start", architecture, layers=1)
    folder = later_version(start, tmp_path / "later")
    trajectories = graded(folder, [[1, 0], [0.2, 0.9]])
    trajectories[0].completion = rlx.Completion(tokens=[7, 8, PAD], logprobs=[-1.0] * 3, step_map=[2, 1, 3])
    cfg = settings({"micro_batch_tokens": budget}, max_grad_norm=0, **GRPO | OWN_METHOD)
    trainer = Trainer(folder, cfg, World(), "float32")
    metrics, advantages = update(trainer, trajectories, reference=Scorer(start, cfg, World(), "float32"))

    stock, reference, losses, drifts = stock_model(folder), stock_model(start), [], []
    even, fourth, rest = range(0, CANVAS, 2), range(0, CANVAS, 4), range(1, CANVAS)
    for place, each in enumerate(trajectories):
        prompt, tokens = each.prompt_ids, each.completion.tokens
        views = ([prompt[0], MASK, *prompt[2:]], tokens, even, fourth), (prompt, tokens, rest, rest)
        (logprobs, entropy), (frozen, _) = (
            map(torch.cat, zip(*(slow_view(model, *view) for view in views), strict=True))
            for model in (stock, reference)
        )
        own = [(each.grade.reward - 0.525) * 0.9**at for at in range(len(tokens))]
        assert dict(advantages)[place] == pytest.approx(own)
        scored = torch.tensor([own[min(at, len(tokens) - 1)] for at in (*fourth, *rest)])
        weights = torch.tensor([0.5] * len(fourth) + [2.0] * len(rest))
        drifts.append((weights * (logprobs - frozen.detach())).mean())
        ratio = (logprobs - logprobs.detach()).mean().exp()
        losses.append(drifts[-1] ** 2 - ratio * scored.mean() - 0.3 * entropy.mean())
    loss = torch.stack(losses).mean()
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert metrics["drift"] == pytest.approx(torch.stack(drifts).mean().item(), abs=1e-5)
    ours = first_gradient(trainer, tmp_path / "state")
    torch.testing.assert_close(ours, gradients(stock, loss), atol=2e-5, rtol=1e-4)


def test_a_users_loss_is_weighed_for_staleness_and_averaged_over_each_groups_tokens(tmp_path):
    old = lively_model(tmp_path / "old", "llama", layers=1)
    new = later_version(old, tmp_path / "new")
    trajectories = [replace(each, versions=[0]) for each in graded(old, [[1, 0, 0], [0, 2]], seed=3)]
    fields = {"loss": REINFORCE, "average_over": "group_tokens", "advantage_scale": "none", "lag_cap": None}
    cfg = settings({"micro_batch_tokens": 20}, max_grad_norm=0, **GRPO | fields)
    trainer = Trainer(new, cfg, World(), "float32")
    train(trainer, trajectories, epoch=2)

    stock, terms = stock_model(new), []
    for each, advantage in zip(trajectories, [2 / 3, -1 / 3, -1 / 3, -1, 1], strict=True):
        logprobs = response_scores(stock, each, cfg)
        terms.append(
            -(logprobs.detach() - torch.tensor(each.completion.logprobs)).exp() * advantage * logprobs
        )
    loss = (torch.cat(terms[:3]).mean() + torch.cat(terms[3:]).mean()) / 2
    ours = first_gradient(trainer, tmp_path / "state")
    torch.testing.assert_close(ours, gradients(stock, loss), atol=2e-5, rtol=1e-4)


def test_only_a_loss_that_may_pool_pays_for_another_pass(tmp_path):
    folder = lively_model(tmp_path, "llada", layers=1)
    trajectories = graded(folder, [[1, 0]])

    def tokens_run(loss):
        trainer, sizes = Trainer(folder, settings(loss=loss), World(), "float32"), []
        embedding = trainer._engine.forward.model.embed_tokens
        embedding.register_forward_hook(lambda _, ids, __: sizes.append(ids[0].numel()))
        train(trainer, trajectories)
        return sum(sizes)

    once = (6 + 12) * sum(len(set(each.completion.step_map)) for each in trajectories)
    assert list(map(tokens_run, ["clipped", f"{EXAMPLES}/loss.py:soft_clip", REINFORCE])) == [
        once,
        once,
        2 * once,
    ]


def test_a_batch_pools_within_each_response():
    places = {"response": [0, 0, 0, 1, 1], "view": [0, 0, 1, 0, 1], "position": [0, 1, 1, 1, 1]}
    values = torch.tensor([1.0, 2, 4, 8, 16])
    batch = rlx.LossBatch(
        logprobs=values, advantages=values, **{k: torch.tensor(v) for k, v in places.items()}
    )
    assert batch.sum(values, "view").tolist() == [3, 3, 4, 8, 16]
    assert batch.sum(values, "response").tolist() == [7, 7, 7, 24, 24]
    assert batch.mean(values, "position").tolist() == [1, 3, 3, 12, 12]


def test_the_code_in_the_manual_works(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/methods.md").read_text(), re.DOTALL)
    assert set(blocks[0].splitlines()) <= set((EXAMPLES / "loss.py").read_text().splitlines())
    (file := tmp_path / "manual.py").write_text("\n".join(["import rlx, torch", *blocks]))
    runpy.run_path(str(file))["test_an_unmoved_policy_gets_the_plain_gradient"]()
    try_method(settings(loss=f"{file}:sequence_loss"), FullAttention(), DECODING)


def example(file, name):
    assert len((EXAMPLES / file).read_text().splitlines()) < 30
    return runpy.run_path(str(EXAMPLES / file))[name]


def test_the_example_advantage():
    by_rank = example("advantage.py", "by_rank")
    assert by_rank(rlx.Group(rewards=[0, 1, 1, 100, 2])) == [-1, -0.25, -0.25, 1, 0.5]
    assert by_rank(rlx.Group(rewards=[3])) == [0]


def test_the_example_loss():
    logprobs = torch.tensor([1.0, 3.0]).log().requires_grad_()
    batch = rlx.LossBatch(logprobs=logprobs, old_logprobs=torch.zeros(2), advantages=torch.tensor([2.0, 2.0]))
    loss, statistics = example("loss.py", "soft_clip")(batch, sharpness=2)
    loss.sum().backward()
    assert statistics["gate_slope"].tolist() == pytest.approx([1, np.cosh(2) ** -2], rel=1e-5)
    assert logprobs.grad.tolist() == pytest.approx([-2, -2 * 3 * np.cosh(2) ** -2], rel=1e-5)


def test_the_example_masking():
    response = rlx.Response(prompt_ids=[1], tokens=[5] * 7, decoding=rlx.Decoding(max_new_tokens=9))
    views = example("masking.py", "random_order")(response, np.random.default_rng(0), views=3)
    hidden = set(range(9))
    for view in views:
        assert set(view.scored) < set(view.hidden) == hidden
        hidden -= set(view.scored)
    assert (len(views), hidden) == (3, {7, 8})


def test_the_example_unmasking_rule():
    low_entropy = example("unmasking.py", "low_entropy")
    block = rlx.Block(
        step=0, positions=[4, 5, 7], tokens=[9] * 3, confidence=[0.5] * 3, entropy=[0.4, 2, 0.3]
    )
    assert (low_entropy(block), low_entropy(block, nats=0.1)) == ([0, 2], [2])
