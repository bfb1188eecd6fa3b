"""The value model's update: each token's value, returns and advantages by GAE, and steps towards them."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from torch import Tensor

from rlx.algorithms.episodes import completion_numbers
from rlx.algorithms.gae import outcome_rewards, process_rewards, standard_scores, stepwise_targets
from rlx.algorithms.interfaces import Advantage, Group
from rlx.algorithms.losses import value_loss
from rlx.algorithms.method import Method
from rlx.models.family import Family
from rlx.sampling.decoding import Decoding
from rlx.training.batching import split_steps
from rlx.training.examples import Example, Scores, by_example, per_token
from rlx.training.loop import Metrics, StepLoop, averaged
from rlx.training.trainer import Trainer
from rlx.tree import grouped

_PREFIX = "value/"


def update_value(
    model: Trainer,
    method: Method,
    groups: Sequence[Group],
    outcomes: Sequence[Advantage],
    examples: Sequence[Example],
    weights: Sequence[float],
    decoding: Decoding,
    loop: StepLoop,
    epoch: int,
    chunk_tokens: int | None,
) -> tuple[Scores, Metrics]:
    """Collective. Returns each token's advantage, from the values before these steps.

    `outcomes` has each response's reward. With `chunk_tokens`, the judge's scores take its place.
    """
    cfg = method.cfg.value
    steps = split_steps(examples, cfg.steps_per_epoch or method.cfg.steps_per_epoch)
    old = loop.score("value", model, steps, decoding)

    judged = (
        [own for group in groups for own in standard_scores(group.members, chunk_tokens)]
        if chunk_tokens
        else []
    )
    returns: Scores = {}
    advantages: Scores = {}
    # An episode's turns are one run of steps, so a reply's last step is followed by the next reply's first.
    completion_of = completion_numbers([member for group in groups for member in group.members])
    for own in grouped(examples, lambda example: completion_of[example.response]).values():
        response, orders = own[-1].response, [_decoding_order(each, method.family, decoding) for each in own]
        stride = 1 + max(each.max(initial=0) for each in orders)
        order = np.concatenate(
            [each.response * stride + part for each, part in zip(own, orders, strict=True)]
        )
        if chunk_tokens:
            positions = np.concatenate([each.positions for each in own])
            rewards = process_rewards(positions, order, judged[response], chunk_tokens, decoding.block_size)
        else:
            rewards = outcome_rewards(order, np.asarray(outcomes[response]).item())
        values = np.concatenate([old[each.index] for each in own])
        own_returns, own_advantages = stepwise_targets(order, rewards, values, cfg.gamma, cfg.lam)
        returns |= by_example(own_returns, own)
        advantages |= by_example(own_advantages, own)

    step_weights = [weight * len(steps) for weight in weights]

    def loss(batch: Sequence[Example], values: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        column = partial(per_token, examples=batch, like=values)
        losses, statistics = value_loss(values, column(old), column(returns), cfg.clip)
        return (losses * column(step_weights)).sum(), averaged(statistics)

    for batch in loop.scheduled(steps if (epoch - 1) % cfg.train_every == 0 else [], [model], _PREFIX):
        loop.record(model.step(batch, decoding, loss), _PREFIX)
    return advantages, {_PREFIX + "clip_fraction": 0.0} | loop.means(_PREFIX) | _fit(old, returns)


def _decoding_order(example: Example, family: Family, decoding: Decoding) -> np.ndarray:
    """A number for each scored token, which rises with the step that committed it."""
    if not family.is_diffusion:
        return example.positions
    if family.has_canvas:
        return example.view_numbers
    # A view replays one step of every block.
    size = decoding.block_size
    blocks = (family.prompt_in_first_block(len(example.prompt), size) + example.positions) // size
    return blocks * size + example.view_numbers


def _fit(old: Scores, targets: Scores) -> Metrics:
    if not targets:
        return {}
    values, returns = (
        np.concatenate([each[index] for index in targets], dtype=float) for each in (old, targets)
    )
    explained = 1 - (returns - values).var() / returns.var() if np.ptp(returns) else 0.0
    return {_PREFIX + "mean": float(values.mean()), _PREFIX + "explained_variance": float(explained)}
