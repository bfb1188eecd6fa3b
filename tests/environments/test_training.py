"""The update on episodes, against the formula computed turn by turn on a stock transformers model."""

from dataclasses import replace
from statistics import fmean, stdev

import pytest
import torch
from models.specimens import lively_model, random_prompts, slow_logprobs, stock_model
from safetensors.torch import load_file, save_file
from training.epochs import DECODING, GRPO, first_gradient, replay, settings, train, update
from training.ranks import save

from rlx import load_policy
from rlx.training.batching import micro_batches
from rlx.training.scorer import Scorer
from rlx.training.trainer import Trainer
from rlx.training.value_config import ValueConfig
from rlx.trajectory import Grade, Trajectory
from rlx.world import World

pytestmark = pytest.mark.xdist_group("environments")

# By task and episode, each turn's reward.
REWARDS = [[[0, 0, 1], [0.5], [-0.1, 0.2]], [[1, 1], [0, 0, 0, 0.5]]]


def played(folder):
    """By task and episode, the turns."""
    policy, observations = load_policy(folder), random_prompts([5, 2, 7, 4])

    def episode(task, sample, rewards):
        prompt = random_prompts([6], seed=task)[0]
        for turn, reward in enumerate(rewards):
            (completion,) = policy.generate([prompt], DECODING, seeds=[10 * sample + turn])
            yield Trajectory(
                **{"task": task, "task_id": str(task), "sample": sample, "turn": turn},
                parent=sample if turn else None,
                prompt_ids=prompt,
                completion=completion,
                grade=Grade(reward=reward, correct=False, verdict="wrong"),
                ending="done",
            )
            prompt = prompt + completion.tokens + observations[turn]

    return [[list(episode(task, *each)) for each in enumerate(group)] for task, group in enumerate(REWARDS)]


def flat(groups):
    return [item for group in groups for turns in group for item in turns]


def logprobs(model, turns):
    return torch.cat([slow_logprobs(model, item.prompt_ids, item.completion, DECODING) for item in turns])


def standardised(returns):
    return [(each - fmean(returns)) / (stdev(returns) + 1e-4) for each in returns]


@pytest.mark.parametrize(("architecture", "tokens"), [("llama", 8192), ("llama", 50), ("sdar", 8192)])
def test_the_gradient_weighs_each_episodes_sampled_tokens_by_its_return(tmp_path, architecture, tokens):
    folder = lively_model(tmp_path / "model", architecture)
    groups, stock = played(folder), stock_model(folder)
    cfg = settings({"micro_batch_tokens": tokens}, max_grad_norm=0, **GRPO)
    trainer = Trainer(folder, cfg, World(), "float32")
    assert train(trainer, flat(groups)[::-1])["logprob_gap"] < 1e-5
    terms = [
        -advantage * logprobs(stock, turns).mean()
        for group, rewards in zip(groups, REWARDS, strict=True)
        for turns, advantage in zip(group, standardised(list(map(sum, rewards))), strict=True)
    ]
    torch.stack(terms).mean().backward()
    expected = {name: weight.grad for name, weight in stock.named_parameters()}
    torch.testing.assert_close(first_gradient(trainer, tmp_path / "state"), expected, atol=5e-6, rtol=1e-4)


def test_a_kl_penalty_in_the_return_is_summed_over_the_turns(tmp_path):
    folder, other = (
        lively_model(tmp_path / "model", "llama"),
        lively_model(tmp_path / "other", "llama", layers=1),
    )
    groups, cfg = played(folder), settings(**GRPO, reference_kl_coef=0.001, reference_kl_in="returns")
    reference = Scorer(other, cfg, World(), "float32")
    found = dict(
        update(Trainer(folder, cfg, World(), "float32"), flat(groups), reference=reference).advantages
    )
    expected = []
    for group, rewards in zip(groups, REWARDS, strict=True):
        ratios = [
            logprobs(stock_model(other), turns) - logprobs(stock_model(folder), turns) for turns in group
        ]
        returns = [
            sum(own) - 0.001 * (d.exp() - 1 - d).sum().item() for own, d in zip(rewards, ratios, strict=True)
        ]
        expected += [each for each, turns in zip(standardised(returns), group, strict=True) for _ in turns]
    assert [found[place] for place in range(len(expected))] == pytest.approx(expected, abs=1e-4)


def test_a_users_advantage_sees_an_episode_whole_and_each_turn_gets_its_share(tmp_path):
    (tmp_path / "own.py").write_text(
        "def count(group):\n"
        "    pairs = zip(group.rewards, group.completions)\n"
        "    return [[total + place for place in range(len(each.tokens))] for total, each in pairs]\n"
    )
    folder = lively_model(tmp_path / "model", "llama")
    groups, cfg = played(folder), settings(**GRPO, advantage=f"{tmp_path}/own.py:count")
    found = dict(update(Trainer(folder, cfg, World(), "float32"), flat(groups)).advantages)
    assert [len(found[place]) for place in range(len(found))] == [
        len(t.completion.tokens) for t in flat(groups)
    ]
    assert [each for place in range(len(found)) for each in found[place]] == pytest.approx(
        [
            sum(item.grade.reward for item in turns) + place
            for group in groups
            for turns in group
            for place in range(sum(len(item.completion.tokens) for item in turns))
        ]
    )


def test_gae_runs_through_an_episodes_turns(tmp_path):
    folder = lively_model(tmp_path / "model", "llama")
    save(Trainer(folder, settings(), World(), "float32", scalar_head=True), tmp_path)
    file = tmp_path / "weights/model.safetensors"
    head = 0.1 * torch.randn(1, 32, generator=torch.Generator().manual_seed(0))
    save_file(
        {name: each.clone() for name, each in load_file(file).items()} | {"value_head.weight": head}, file
    )
    groups, stock, gamma, lam = played(folder), stock_model(folder), 0.9, 0.8
    raw = GRPO | {"baseline": "none", "advantage_scale": "none"}
    cfg = settings(**raw, value=ValueConfig(enabled=True, gamma=gamma, lam=lam))
    critic = Trainer(file.parent, cfg.for_value(), World(), "float32", scalar_head=True)
    found = dict(update(Trainer(folder, cfg, World(), "float32"), flat(groups), value=critic).advantages)

    expected = []
    for turns in (turns for group in groups for turns in group):
        values = []
        for item in turns:
            hidden = stock.model(torch.tensor([item.prompt_ids + item.completion.tokens])).last_hidden_state
            values += (hidden[0, len(item.prompt_ids) - 1 : -1] @ head[0]).tolist()
        own = [sum(item.grade.reward for item in turns) - values[-1]]
        for value, following in zip(values[-2::-1], values[:0:-1], strict=True):
            own.insert(0, gamma * following - value + gamma * lam * own[0])
        expected += own
    assert [each for place in range(len(found)) for each in found[place]] == pytest.approx(expected, abs=1e-4)


def test_a_micro_batch_pays_once_for_an_episodes_prompts(tmp_path):
    folder = lively_model(tmp_path, "sdar")
    examples = replay(Scorer(folder, settings(), World(), "float32"), played(folder)[1][1])
    needed = examples[-1].shared_tokens + sum(each.own_tokens for each in examples)
    assert [len(micro_batches(examples, budget)) for budget in (needed, needed - 1)] == [1, 2]
    misaligned = [replace(each, block_size=1000) for each in examples]
    assert len(micro_batches(misaligned, needed)) > 1
