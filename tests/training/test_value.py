"""The value model and process rewards: recursions on worked examples, and whole epochs against a slow one."""

import math
import statistics
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from models.specimens import lively_model, read_files, stock_model
from safetensors.torch import load_file, save_file
from training.epochs import GRPO, first_gradient, graded, settings, stored, train, update
from training.ranks import save
from training.rows import gradients, stock_value_model, trace_rows, with_pads

from rlx import Completion, RlxError
from rlx.algorithms.gae import outcome_rewards, process_rewards, standard_scores, stepwise_targets
from rlx.training.loop import StepLoop
from rlx.training.trainer import Trainer
from rlx.training.value_config import ValueConfig
from rlx.trajectory import Trajectory
from rlx.world import World

HEAD = 0.1 * torch.randn(1, 32, generator=torch.Generator().manual_seed(0))
PPO = GRPO | {"baseline": "none", "advantage_scale": "none", "average_over": "tokens"}
CHUNK = 3


def test_a_worked_example():
    # The steps' mean values are 0.4, 0.5 and 0.8, and their advantages -0.1, 0.2 and 1.2.
    steps, values = np.array([5, 2, 9, 2, 9]), np.array([0.5, 0.2, 1.0, 0.6, 0.6])
    rewards = outcome_rewards(steps, 2.0)
    assert rewards.tolist() == [0, 0, 2, 0, 2]
    returns, advantages = stepwise_targets(steps, rewards, values, gamma=0.5, lam=0.5)
    assert returns == pytest.approx([1, 0.5, 2, 0.5, 2])
    assert advantages == pytest.approx([0.2, 0.1, 1.0, -0.3, 1.4])
    # Undiscounted, every value but a token's own cancels.
    assert stepwise_targets(steps, rewards, values, 1, 1)[1] == pytest.approx(2 - values)


def test_a_chunks_score_goes_to_the_tokens_that_complete_it():
    steps = np.array([1, 2, 9, 4, 4, 3, 5, 6, 7, 8, 10, 11, 13, 12])
    rewards = process_rewards(np.arange(14), steps, [1, 2, 4], chunk_tokens=6, block_size=3)
    assert rewards.tolist() == [0, 0, 0, 1, 1, 0, 0, 0, 0, 0, 0, 2, 4, 0]
    # The last step may complete an earlier chunk too, and unscored pads may end one.
    assert process_rewards(np.arange(3), np.array([1, 3, 2]), [1, 4], 2, 4).tolist() == [0, 5, 0]
    assert process_rewards(np.array([0, 2]), np.array([1, 2]), [1, 4], 2, 1).tolist() == [0, 5]


def judged(scores, length):
    completion = Completion(tokens=[1] * length)
    return Trajectory(
        task=0, task_id="a", sample=0, prompt_ids=[], completion=completion, chunk_scores=scores
    )


def test_scores_are_standardised_among_the_responses_that_reach_a_chunk():
    found = standard_scores([judged([1], 2), judged([1, 1, -1], 5), judged([-1, 1], 4)], chunk_tokens=2)
    high, low = math.sqrt(0.5), -math.sqrt(2)
    assert found == [pytest.approx(each) for each in ([high], [high, 0, -1], [low, 0])]
    for scores in ([], [1, 1, 1]):
        with pytest.raises(RlxError, match="has 2 chunks"):
            standard_scores([judged(scores, 4)], chunk_tokens=2)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    @cache
    def make(architecture):
        """A policy, and a value model with its backbone under HEAD."""
        root = tmp_path_factory.mktemp(architecture)
        policy = lively_model(root / "policy", architecture)
        save(Trainer(policy, settings(), World(), "float32", scalar_head=True), root)
        file = root / "weights/model.safetensors"
        weights = {name: weight.clone() for name, weight in load_file(file).items()}
        save_file(weights | {"value_head.weight": HEAD}, file)
        return policy, file.parent

    return make


def trainers(policy, value, cfg):
    critic = Trainer(value, cfg.for_value(), World(), "float32", scalar_head=True)
    return Trainer(policy, cfg, World(), "float32"), critic


def with_scores(trajectories):
    rng = np.random.default_rng(0)
    for each in trajectories:
        each.chunk_scores = rng.choice([-1.0, 1.0], math.ceil(len(each.completion.tokens) / CHUNK)).tolist()
    return trajectories


def slow_rewards(each, group, step_of, cfg, process):
    """By the index of each trainable token."""
    rewards = dict.fromkeys(step_of, 0.0)

    def pay(candidates, amount):
        for j in candidates:
            rewards[j] += amount * (step_of[j] == max(step_of[i] for i in candidates))

    if not process:
        outcomes = np.array([other.grade.reward for other in group])
        scaled = (each.grade.reward - outcomes.mean()) / outcomes.std()
        pay(step_of, each.grade.reward if cfg.baseline == "none" else scaled)
    for chunk, score in enumerate(each.chunk_scores if process else []):
        peers = np.array([other.chunk_scores[chunk] for other in group if len(other.chunk_scores) > chunk])
        if len(peers) > 1:
            score = (score - peers.mean()) / peers.std() if peers.std() else 0
        last = chunk == len(each.chunk_scores) - 1
        pay([j for j in step_of if last or j // CHUNK == chunk], score)
    return rewards


def slow_targets(step_of, r, v, gamma, lam):
    returns, advantages = {}, {}
    next_return = next_value = next_advantage = 0
    for t in sorted(set(step_of.values()), reverse=True):
        tokens = [j for j in step_of if step_of[j] == t]
        for j in tokens:
            returns[j] = r[j] + gamma * next_return
            advantages[j] = r[j] - v[j] + gamma * next_value + gamma * lam * next_advantage
        mean_r, mean_v = statistics.fmean(r[j] for j in tokens), statistics.fmean(v[j] for j in tokens)
        next_advantage = mean_r - mean_v + gamma * next_value + gamma * lam * next_advantage
        next_return, next_value = mean_r + gamma * next_return, mean_v
    return returns, advantages


@pytest.mark.parametrize(
    ("architecture", "fields", "process"),
    [
        ("sdar", {}, False),
        ("sdar", {"shrink": 2}, True),
        ("Dream", {"shrink": 3, "post_num": 0}, False),
        ("llada", {"shrink": 2}, True),
        ("llama", PPO, False),
        ("llama", PPO, True),
    ],
)
def test_both_gradients_follow_the_values_from_before_the_update(
    models, tmp_path, architecture, fields, process
):
    folder, value_folder = models(architecture)
    trajectories = with_scores(with_pads(graded(folder, [[1, 0, 0], [0.2, 0.9]])))
    value = ValueConfig(enabled=True, lr=0.05, gamma=0.9, lam=0.7)
    cfg = settings({"micro_batch_tokens": 50}, max_grad_norm=0, value=value, **fields)
    policy, critic = trainers(folder, value_folder, cfg)
    metrics, kept = update(policy, trajectories, value=critic, chunk_tokens=CHUNK if process else None)

    stock, stock_value = stock_model(folder), stock_value_model(folder, HEAD)
    policy_rows, value_rows, pairs = [], [], []
    for place, each in enumerate(trajectories):
        rows = list(trace_rows(stock_value, each, cfg))
        step_of = {j: t for row in rows for j, t in zip(row.places, row.steps, strict=True)}
        v = {j: value for row in rows for j, value in zip(row.places, row.scores.tolist(), strict=True)}
        group = [other for other in trajectories if other.task == each.task]
        returns, advantages = slow_targets(
            step_of, slow_rewards(each, group, step_of, cfg, process), v, 0.9, 0.7
        )
        in_order = [advantages.get(j, 0) for j in range(len(each.completion.tokens))]
        assert dict(kept)[place] == pytest.approx(in_order, abs=1e-4)
        pairs += [(v[j], returns[j]) for j in v]
        for row, own in zip(rows, trace_rows(stock, each, cfg), strict=True):
            value_rows.append((row.scores - torch.tensor([returns[j] for j in row.places]).float()) ** 2 / 2)
            ratio = (own.scores - own.scores.detach()).exp()
            policy_rows.append(-ratio * torch.tensor([advantages[j] for j in row.places]).float())

    def average(rows):
        if architecture == "llama":
            return torch.cat(rows).mean()
        longest = max(len(each.completion.tokens) for each in trajectories)
        return torch.stack(
            [row.sum() / (longest if architecture == "sdar" else len(row)) for row in rows]
        ).mean()

    for prefix, trainer, model, rows in (
        ("", policy, stock, policy_rows),
        ("value/", critic, stock_value, value_rows),
    ):
        loss = average(rows)
        assert metrics[prefix + "loss"] == pytest.approx(loss.item(), abs=1e-5)
        ours = first_gradient(trainer, tmp_path / f"{prefix}state".replace("/", "-"))
        ours = {name.replace("value_head", "lm_head"): gradient for name, gradient in ours.items()}
        torch.testing.assert_close(ours, gradients(model, loss), atol=2e-5, rtol=1e-4)
    values, returns = np.array(pairs).T
    assert metrics["value/mean"] == pytest.approx(values.mean(), abs=1e-5)
    explained = 1 - (returns - values).var() / returns.var()
    assert metrics["value/explained_variance"] == pytest.approx(explained, rel=1e-4)


def test_an_epoch_resumes_bit_for_bit_in_either_phase(models, tmp_path):
    cfg = settings(steps_per_epoch=2, value=ValueConfig(enabled=True, lr=0.02, clip=0.01))
    trajectories, snapshots, order = graded(models("sdar")[0], [[1, 0], [0, 2]]), [], []

    def keep(name, policy, critic):
        save(policy, tmp_path / name / "policy")
        save(critic, tmp_path / name / "value")

    policy, critic = trainers(*models("sdar"), cfg)

    def may_stop(loop):
        keep(str(len(snapshots)), policy, critic)
        snapshots.append(stored(loop))
        order.append((loop.totals.get("value/steps", 0), loop.totals.get("steps", 0)))

    expected = train(policy, trajectories, loop := StepLoop(may_stop=may_stop), value=critic)
    may_stop(loop)
    assert order == [(0, 0)] * 3 + [(1, 0), (2, 0), (2, 1), (2, 2)]
    assert expected["value/clip_fraction"] > 0
    for number, snapshot in enumerate(snapshots):
        saved = tmp_path / str(number)
        policy, critic = trainers(saved / "policy/weights", saved / "value/weights", cfg)
        policy.load_state(saved / "policy/state")
        critic.load_state(saved / "value/state")
        metrics = train(policy, trajectories, StepLoop(snapshot), value=critic)
        assert metrics == pytest.approx(expected, rel=1e-4, abs=1e-6)
        keep("resumed", policy, critic)
        for part in () if torch.cuda.is_available() else ("policy/weights", "value/weights"):
            assert read_files(tmp_path / "resumed" / part) == read_files(tmp_path / "6" / part)


def test_the_value_model_gives_advantages_in_epochs_that_do_not_train_it(models):
    cfg = settings(value=ValueConfig(enabled=True, train_every=2, steps_per_epoch=2), **PPO)
    policy, critic = trainers(*models("llama"), cfg)
    failures = graded(models("llama")[0], [[0, 0]])
    epochs = [train(policy, failures, epoch=epoch, value=critic) for epoch in (1, 2, 3)]
    assert [each["value/steps"] for each in epochs] == [2, 0, 2]
    assert all(each["grad_norm"] > 0 for each in epochs)
    assert train(policy, [], value=critic)["value/steps"] == 0


def test_a_value_model_of_another_family_is_refused(models):
    cfg = replace(settings(), value=ValueConfig(enabled=True))
    policy, critic = trainers(models("sdar")[0], models("llama")[1], cfg)
    with pytest.raises(RlxError, match="autoregressive family"):
        train(policy, [], value=critic)
