"""The published objectives: against their authors' vectors, and against oracles where there are none."""

import itertools
import json
import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from models.specimens import PAD, later_version, lively_model, slow_logprobs, stock_model
from needs import shared
from training.epochs import DECODING, first_gradient, graded, settings, train
from training.rows import gradients
from training.test_plugins import slow_view

import rlx
from rlx.algorithms import policy_gradient
from rlx.algorithms.dpo import update_dpo
from rlx.algorithms.method import Method
from rlx.algorithms.objectives import agrpo, cispo, diffu_grpo, ebpo, espo, gdpo, spg, vrpo
from rlx.algorithms.pairs import Pair
from rlx.algorithms.trial import try_method
from rlx.config.compose import compose
from rlx.models.families.full_attention import FullAttention
from rlx.training.loop import StepLoop
from rlx.training.scorer import Scorer
from rlx.training.trainer import Trainer
from rlx.trajectory import Grade, Trajectory
from rlx.world import World


def preset(name, **changes):
    """The shipped trainer, with one step whose gradient can be read back."""
    cfg = compose([f"trainer={name}", "model=sdar"]).trainer
    usual = {"passes": 1, "steps_per_epoch": 1, "max_grad_norm": 0, "max_logprob_gap": None}
    return replace(cfg, **usual | changes)


def response(length=6, canvas=6, full_attention=True, **more):
    decoding = rlx.Decoding(max_new_tokens=canvas, block_size=3, steps_per_block=3)
    tokens = list(range(10, 10 + length))
    return rlx.Response(
        prompt_ids=[1] * 4, tokens=tokens, decoding=decoding, full_attention=full_attention, **more
    )


class Dictated:
    """A generator whose permutations and counts are given, so that a masking draws the authors' masks."""

    def __init__(self, permutations, counts=()):
        self.permutations, self.counts = list(permutations), list(counts)

    def permutation(self, _):
        return np.array(self.permutations.pop(0), dtype=int)

    def integers(self, _):
        return self.counts.pop(0)


def golden_views(name, own, masks, case):
    prompt = len(own.prompt_ids)
    hidden = [[at for at, bit in enumerate(mask[prompt:]) if bit == "1"] for mask in masks]
    if name == "espo":
        pairs = list(zip(hidden[::2], hidden[1::2], strict=True))
        rng = Dictated([a + b for a, b in pairs], [len(a) for a, _ in pairs])
        return espo.masking(own, rng, pairs=len(pairs))
    if name == "gdpo":
        orders = [[*each, *set(range(own.length)) - set(each)] for each in hidden]
        return gdpo.masking(own, Dictated(orders), nodes=case["settings"]["nodes"])
    views = []
    for mask, each in zip(masks, hidden, strict=True):
        live = [at for at in each if at < len(own.tokens)]
        in_prompt = [at for at, bit in enumerate(mask[:prompt]) if bit == "1"]
        views.append(rlx.View(each, live, len(own.tokens) / len(live), in_prompt))
    return views


class ScaledLogits(Scorer):
    """The vectors' old and reference models: the same weights, with their logits multiplied."""

    scale = 1.0

    def score(self, examples, decoding, entropy=False):
        return super().score(examples, replace(decoding, temperature=1 / self.scale), entropy)


# GDPO's third case pins its unshared masks, which are a defect.
CASES = [(name, case) for name in ("diffu_grpo", "wd1", "spg", "espo", "gdpo") for case in range(3)][:-1]


@pytest.mark.parametrize(("name", "number"), CASES)
def test_the_whole_update_gives_the_authors_loss_and_gradient(tmp_path, monkeypatch, name, number):
    case = json.loads(shared(f"golden/objectives/{name}.json").read_text())["cases"][number]
    given, inputs, outputs, folder = case["settings"], case["inputs"], case["outputs"], shared("golden/llada")
    eos, size = json.loads((folder / "config.json").read_text())["eos_token_id"], given["group_size"]
    cfg = preset(name, clip=given.get("clip", 0.2), reference_kl_coef=given.get("kl_coef", 0.0))
    cfg.memory.micro_batch_tokens = 50
    if name == "spg":
        cfg.loss_options = {"gamma": given["eubo_beta"], "omega": given["eubo_weight"]}
    trajectories = [
        Trajectory(
            task=place // size,
            task_id="",
            sample=place % size,
            prompt_ids=prompt,
            completion=rlx.Completion(
                tokens=tokens, logprobs=[0.0] * len(tokens), step_map=[0] * len(tokens)
            ),
            grade=Grade(reward=reward, correct=False, verdict="wrong"),
        )
        for place, (prompt, ids, reward) in enumerate(
            zip(inputs["prompt_ids"], inputs["completion_ids"], inputs["rewards"], strict=True)
        )
        for tokens in [ids[: ids.index(eos) + 1] if eos in ids else ids]
    ]
    masks = {
        tuple(each.completion.tokens): own for each, own in zip(trajectories, inputs["masks"], strict=True)
    }
    assert len(masks) == len(trajectories)
    policy, loop = Trainer(folder, cfg, World(), "float32"), StepLoop()
    method = Method(cfg, FullAttention(), [eos])
    method.masking_plugin = replace(
        method.masking_plugin, function=lambda own, _: golden_views(name, own, masks[tuple(own.tokens)], case)
    )
    # A vector of two groups is normalised over both at once, which the published batching never does.
    lengths = np.array([len(each.completion.tokens) for each in trajectories]).reshape(-1, size)
    if name == "diffu_grpo" and len(lengths) > 1:
        method.cfg.average_over = "tokens"
    if name == "spg" and len(lengths) > 1:
        for each in trajectories:
            each.grade.reward *= lengths[each.task].mean() / lengths.mean()
    old, reference = (ScaledLogits(folder, cfg, World(), "float32") for _ in range(2))
    old.scale, reference.scale = given.get("old_logit_scale"), given.get("reference_logit_scale")
    if old.scale:
        # As if the only step were a later one.
        dealt, split, score = [], policy_gradient.split_steps, loop.score
        monkeypatch.setattr(policy_gradient, "split_steps", lambda *a: dealt.extend(split(*a)) or dealt)
        loop.score = lambda key, model, parts, d: score(
            key, *((old, dealt) if key == "old" else (model, parts)), d
        )
    canvas = len(inputs["completion_ids"][0])
    decoding = rlx.Decoding(max_new_tokens=canvas, block_size=4, temperature=0.9)
    frozen = reference if method.needs_reference else None
    metrics, _ = policy_gradient.update_policy(
        policy, method, trajectories, decoding, loop, epoch=1, seed=0, reference=frozen
    )

    assert metrics["loss"] == pytest.approx(outputs["loss"], abs=1e-4, rel=1e-4)
    expected = torch.tensor(outputs["grad_final_norm"])
    if not expected.any():
        assert metrics["steps"] == 0
        return
    found = first_gradient(policy, tmp_path / "state")["model.norm.weight"]
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4 * max(1, expected.abs().max().item()))


def estimate(views, score):
    weighted = (
        np.full(len(view.scored), view.weight) * [score(view.hidden, at) for at in view.scored]
        for view in views
    )
    return sum(each.sum() for each in weighted)


@pytest.mark.parametrize(
    ("masking", "own", "blocks"),
    [
        (espo.masking, response(3, 4), [range(4)]),
        (espo.masking, response(4, 6, full_attention=False), [range(2), range(2, 4)]),
        (vrpo.masking, response(4), [range(4)]),
        (lambda *a: ebpo.masking(*a, views=3), response(5, full_attention=False), [range(2), range(2, 5)]),
    ],
)
def test_an_elbos_estimate_is_the_mean_likelihood_over_all_orders(masking, own, blocks):
    def score(hidden, at):
        (block,) = (each for each in blocks if at in each)
        return -1 - at * sum(1 + other for other in hidden if other in block) ** 1.5 / 10

    exact = sum(
        np.mean(
            [
                sum(score(order[k:], at) for k, at in enumerate(order))
                for order in itertools.permutations(each)
            ]
        )
        for each in blocks
    )
    rng = np.random.default_rng(0)
    drawn = [estimate(masking(own, rng), score) for _ in range(1500)]
    error = np.std(drawn) / math.sqrt(len(drawn))
    assert abs(np.mean(drawn) - exact) < 4 * error < 0.06 * abs(exact)


@pytest.mark.parametrize("prefer", ["surprisal", "none"])
def test_agrpo_weighs_each_decoding_step_equally_on_average(prefer):
    own = response(5, step_map=[2, 0, 1, 3, 3], logprobs=[-0.3, -2.0, -1.0, -0.2, -0.2])
    rng, totals = np.random.default_rng(0), Counter()
    for _ in range(1000):
        for view in agrpo.masking(own, rng, draws=3, prefer=prefer):
            totals[tuple(view.scored), tuple(sorted(view.hidden))] += view.weight / 1000
    steps = [((1,), (0, 1, 2, 3, 4)), ((2,), (0, 2, 3, 4)), ((0,), (0, 3, 4)), ((3, 4), (3, 4))]
    assert totals == pytest.approx(dict.fromkeys(steps, 0.25), abs=0.04)


def test_spg_opens_live_blocks_alike_and_diffu_grpo_hides_the_whole_canvas():
    own, rng, opened = response(8, 12), np.random.default_rng(0), Counter()
    for _ in range(600):
        views = spg.masking(own, rng, context_rate=0)
        blocks = [min(view.scored) // 3 for view in views]
        assert blocks[0] != blocks[1]
        opened.update(blocks)
        for view, block in zip(views, blocks, strict=True):
            assert set(view.hidden) >= set(range(min(8, 3 * block + 3), 12))
            assert (sorted(view.scored), view.weight) == (
                sorted(set(view.hidden) & set(range(8))),
                8 / len(view.scored),
            )
    assert opened == pytest.approx({0: 400, 1: 400, 2: 400}, abs=40)
    views = [diffu_grpo.masking(own, rng)[0] for _ in range(1000)]
    assert (list(views[0].hidden), list(views[0].scored)) == (list(range(12)), list(range(8)))
    assert np.mean([len(view.hidden_prompt) for view in views]) / 4 == pytest.approx(0.15, abs=0.02)


def test_spgs_upper_bound_keeps_a_token_whose_probability_underflows():
    logprobs = torch.tensor([-200.0, -1.0], requires_grad=True)
    loss = spg.loss(rlx.LossBatch(logprobs=logprobs, advantages=-torch.ones(2)), omega=1).mean()
    loss.backward()
    assert (loss.item(), logprobs.grad.tolist()) == (pytest.approx(-100.5), pytest.approx([0.5, 0.5]))


def test_cispo_caps_a_tokens_weight_and_keeps_its_gradient():
    logprobs = torch.tensor([0.5, 0.5, 0.5]).log().requires_grad_()
    batch = rlx.LossBatch(
        logprobs=logprobs,
        old_logprobs=torch.tensor([0.01, 0.25, 1]).log(),
        advantages=torch.tensor([1, 1, -3.0]),
    )
    cispo.loss(batch)[0].sum().backward()
    assert logprobs.grad.tolist() == pytest.approx([-5, -2, 1.5])


def assert_gradient(trainer, model, loss, folder):
    found, expected = first_gradient(trainer, folder / "state"), gradients(model, loss)
    assert max(each.abs().max() for each in expected.values()) > 1e-3
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=2e-5)


def normalised(trajectories):
    rewards = np.array([each.grade.reward for each in trajectories])
    return (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-4)


def recorded_views(monkeypatch):
    found, views_of = [], Method.views_of
    monkeypatch.setattr(Method, "views_of", lambda *a: found.extend(own := list(views_of(*a))) or own)
    return found


def slow_elbo(model, prompt, tokens, views, count):
    """Each block's masked log-probabilities times its size over their number, by one pass for each."""
    total, block_of = 0, lambda at: (len(prompt) + at) // DECODING.block_size
    for view in views:
        hidden = [*view.scored, *range(len(tokens), DECODING.max_new_tokens)]
        logprobs, _ = slow_view(model, prompt, tokens, hidden, list(view.scored))
        sizes, masked = Counter(map(block_of, range(len(tokens)))), Counter(map(block_of, view.scored))
        total += sum(
            each * count(sizes, masked, block_of(at)) for each, at in zip(logprobs, view.scored, strict=True)
        )
    return total / len(views)


def test_ebpo_follows_the_gradient_of_the_blocks_elbos(tmp_path, monkeypatch):
    folder, seen = lively_model(tmp_path / "start", layers=1), recorded_views(monkeypatch)
    trajectories, stock = graded(folder, [[1, 0, 0.2]]), stock_model(folder)
    trainer = Trainer(folder, preset("ebpo", tempered=True, masking_options={"views": 2}), World(), "float32")
    train(trainer, trajectories)
    elbos = [slow_elbo(stock, *each, lambda sizes, masked, b: sizes[b] / masked[b]) for each in seen]
    loss = -sum(a * elbo for a, elbo in zip(normalised(trajectories), elbos, strict=True)) / 3
    assert_gradient(trainer, stock, loss, tmp_path)


def test_vrpo_is_dpo_on_elbos_whose_masks_the_reference_shares(tmp_path, monkeypatch):
    start, seen = lively_model(tmp_path / "start", "llada", layers=1), recorded_views(monkeypatch)
    folder = later_version(start, tmp_path / "later")
    cfg = preset("vrpo", masking_options={"views": 3})
    cfg.preferences.source = "dataset"
    trainer, reference = Trainer(folder, cfg, World(), "float32"), Scorer(start, cfg, World(), "float32")
    pair = Pair.written("", "a", "b", prompt_ids=[5, 6], chosen_ids=[7, 8, 9, PAD], rejected_ids=[9, 7, PAD])
    metrics = update_dpo([trainer], [pair], [DECODING], StepLoop(), seed=0, references=[reference])
    monkeypatch.setattr(DECODING, "temperature", 1.0)
    stock = stock_model(folder)
    (winner, loser), (old_winner, old_loser) = (
        [slow_elbo(model, *each, lambda sizes, masked, _: sizes.total() / masked.total()) for each in seen]
        for model in (stock, stock_model(start))
    )
    loss = -torch.nn.functional.logsigmoid(0.2 * (winner - loser - (old_winner - old_loser).detach()))
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert_gradient(trainer, stock, loss, tmp_path)


def test_justgrpo_follows_the_gradient_of_what_the_sampler_drew(tmp_path, monkeypatch):
    folder = lively_model(tmp_path / "start", "llada", layers=1)
    monkeypatch.setattr(DECODING, "block_size", 1)
    monkeypatch.setattr(DECODING, "steps_per_block", 1)
    trajectories, stock = graded(folder, [[1, 0]]), stock_model(folder)
    trainer = Trainer(folder, preset("justgrpo"), World(), "float32")
    train(trainer, trajectories)
    logprobs = [slow_logprobs(stock, each.prompt_ids, each.completion, DECODING) for each in trajectories]
    loss = -sum(a * each.sum() for a, each in zip(normalised(trajectories), logprobs, strict=True))
    assert_gradient(trainer, stock, loss / (2 * DECODING.max_new_tokens), tmp_path)


@pytest.mark.parametrize("architecture", ["sdar", "qwen3"])
def test_distillation_learns_from_a_group_of_equal_rewards(tmp_path, architecture):
    folder = lively_model(tmp_path / "start", architecture, layers=1)
    other = later_version(folder, tmp_path / "teacher")
    trajectories, stock, cfg = graded(folder, [[1, 1]]), stock_model(folder), preset("distill")
    trainer = Trainer(folder, cfg, World(), "float32")
    metrics = train(trainer, trajectories, teacher=Scorer(other, cfg, World(), "float32"))
    own, teachers = (
        torch.cat([slow_logprobs(model, each.prompt_ids, each.completion, DECODING) for each in trajectories])
        for model in (stock, stock_model(other))
    )
    assert metrics["teacher_kl"] == pytest.approx((own - teachers).mean().item(), abs=1e-4)
    assert_gradient(trainer, stock, ((own - teachers).detach() * own).mean(), tmp_path)


def test_the_entropy_bonus_is_the_gradient_of_the_mean_entropy(tmp_path):
    folder = lively_model(tmp_path / "start", "qwen3", layers=1)
    trajectories, stock = graded(folder, [[1, 1]]), stock_model(folder)
    cfg = settings(entropy_coef=0.5, max_grad_norm=0, drop_constant_groups=False, average_over="sequences")
    idle = train(Trainer(folder, replace(cfg, entropy_coef=0), World(), "float32"), trajectories)
    metrics = train(trainer := Trainer(folder, cfg, World(), "float32"), trajectories)
    logits = [
        stock(torch.tensor([each.prompt_ids + each.completion.tokens])).logits[
            0, len(each.prompt_ids) - 1 : -1
        ]
        for each in trajectories
    ]
    entropy = (
        torch.distributions.Categorical(logits=torch.cat(logits) / DECODING.temperature).entropy().mean()
    )
    assert [metrics["entropy"], idle["entropy"]] == pytest.approx([entropy.item()] * 2, abs=1e-4)
    assert idle["steps"] == 0
    assert_gradient(trainer, stock, -0.5 * entropy, tmp_path)


@pytest.mark.parametrize("name", ["diffu_grpo", "gdpo"])
def test_each_pass_draws_views_that_the_old_policy_shares(tmp_path, monkeypatch, name):
    folder, seen = lively_model(tmp_path / "start", "llada", layers=1), recorded_views(monkeypatch)
    cfg = preset(name, passes=3, lr=1e-12, clip=1e-3, reference_kl_coef=0.0)
    metrics = train(Trainer(folder, cfg, World(), "float32"), graded(folder, [[1, 0, 1, 0]]))
    assert (metrics["steps"], metrics["clip_fraction"]) == (3, 0)
    drawn = [
        repr([(v.hidden, v.hidden_prompt) for *_, views in seen[at : at + 4] for v in views])
        for at in (0, 4, 8)
    ]
    assert len(set(drawn)) == 3


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ("model=qwen trainer=espo", "likelihood is exact. Use trainer=grpo"),
        ("model=qwen trainer=vrpo", "likelihood is exact. Use trainer=dpo"),
        ("model=llada trainer=ebpo", "only a block-diffusion model"),
        ("model=llada trainer=justgrpo", "decoding.block_size=1"),
        ("model=sdar trainer=justgrpo", "decoding.strategy=sequential"),
        ("trainer=distill", "needs a teacher"),
        ("trainer=spg trainer.reference_kl_coef=0.1", "has no KL term"),
        ("trainer=dpo trainer.masking=espo", "because trainer.method is dpo"),
        ("trainer.schedule=cosine", "trainer.decay_epochs"),
        ("trainer=grpo rollout.refills=2", "drops none"),
        ("eval.patience=2 eval.tasks=0", "evaluates nothing"),
    ],
)
def test_what_makes_no_sense_is_refused_with_the_reason(overrides, reason):
    with pytest.raises(rlx.RlxError, match=reason):
        compose(overrides.split()).check()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"loss_options": {"beta": 2}}, "gamma, omega"),
        ({"loss_options": {"gamma": 0.5}}, "no upper bound"),
        ({"masking_options": {"views": 0}}, "masking_options.views=0"),
    ],
)
def test_a_bad_option_is_refused_before_the_run(options, reason):
    with pytest.raises(rlx.RlxError, match=reason):
        try_method(preset("spg", **options), FullAttention(), DECODING)
