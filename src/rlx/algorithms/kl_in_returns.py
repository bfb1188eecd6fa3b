"""Advantages under `reference_kl_in=returns`, where the KL penalty is taken from each response's reward."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from rlx.algorithms.advantages import centred, is_constant
from rlx.algorithms.episodes import completion_numbers
from rlx.algorithms.interfaces import Advantage, Group
from rlx.algorithms.losses import kl_estimate
from rlx.algorithms.method import Method
from rlx.sampling.decoding import Decoding
from rlx.training.batching import split_steps
from rlx.training.loop import StepLoop
from rlx.training.scorer import Scorer
from rlx.tree import grouped


def penalised_advantages(
    policy: Scorer,
    reference: Scorer,
    method: Method,
    groups: Sequence[Group],
    decoding: Decoding,
    loop: StepLoop,
) -> list[Advantage]:
    """Collective. The loop keeps both models' scores, so the update does not take them again."""
    cfg, responses = method.cfg, [member for group in groups for member in group.members]
    # The masking is the trace, which draws nothing.
    examples = policy.measure(method.views(responses, decoding, seed=0), decoding)
    steps = split_steps(examples, cfg.steps_per_epoch)
    old, frozen = (
        loop.score("old", policy, steps, decoding),
        loop.score("reference", reference, steps, decoding),
    )
    penalties = np.zeros(len(responses))
    for response, own in grouped(examples, lambda example: example.response).items():
        log_ratios = torch.from_numpy(np.concatenate([old[each.index] - frozen[each.index] for each in own]))
        penalties[response] = cfg.reference_kl_coef * kl_estimate(log_ratios).sum().item()
    # An episode's is the sum over its turns.
    totals = np.bincount(completion_numbers(responses), penalties)
    return loop.once("advantages", lambda: policy.world.broadcast(with_penalties(method, groups, totals)))


def with_penalties(method: Method, groups: Sequence[Group], penalties: np.ndarray) -> list[Advantage]:
    """Where a group's rewards are equal, the penalty goes around the advantage function.

    Divided by their own spread, the slightest differences in KL would become full-sized advantages.
    """
    penalised, unscaled = [], []
    for group, own in zip(
        groups, np.split(penalties, np.cumsum([len(each.rewards) for each in groups])), strict=False
    ):
        if is_constant(group.rewards):
            penalised.append(group)
            unscaled += centred((-own).tolist(), method.cfg.baseline)
        else:
            penalised.append(replace(group, rewards=(group.rewards - own).tolist()))
            unscaled += [0.0] * len(own)
    kept = [reward for group in penalised for reward in group.rewards]
    advantages = method.advantages([replace(group, trained_rewards=kept) for group in penalised])
    return [np.add(advantage, extra).tolist() for advantage, extra in zip(advantages, unscaled, strict=True)]
