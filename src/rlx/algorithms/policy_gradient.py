"""The policy-gradient update: GRPO, PPO, TraceRL and every method of their kind.

    groups -> advantages -> views -> log-probabilities -> loss -> step

`method` holds the three functions that a user can replace: the advantage, the masking and the loss. `loop`
remembers what it has computed and which steps it has taken, so that a stopped update goes on where it was.
"""

import logging
import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from rlx.algorithms.averaging import token_weights
from rlx.algorithms.episodes import by_turn
from rlx.algorithms.groups import form_groups
from rlx.algorithms.interfaces import LossBatch
from rlx.algorithms.kl_in_returns import penalised_advantages
from rlx.algorithms.logprob_gap import LogprobGap, probe_entropy, sampler_logprobs
from rlx.algorithms.losses import staleness_weight
from rlx.algorithms.method import Method
from rlx.algorithms.tokens import by_position, by_scored_token, token_indices
from rlx.algorithms.value import update_value
from rlx.sampling.decoding import Decoding
from rlx.training.batching import split_steps
from rlx.training.examples import Example, per_token
from rlx.training.loop import Metrics, StepLoop, UpdateResult, averaged
from rlx.training.scorer import Scorer
from rlx.training.trainer import Trainer
from rlx.trajectory import Trajectory

log = logging.getLogger(__name__)


def update_policy(
    policy: Trainer,
    method: Method,
    trajectories: Sequence[Trajectory],
    decoding: Decoding,
    loop: StepLoop,
    *,
    epoch: int,
    seed: int,
    agent: int = 0,
    value: Trainer | None = None,
    reference: Scorer | None = None,
    behaviour: Scorer | None = None,
    teacher: Scorer | None = None,
    chunk_tokens: int | None = None,
) -> UpdateResult:
    """Collective. One agent's update on an epoch's graded trajectories.

    `value` is the value model, `reference` the frozen epoch 0, `behaviour` the older weights that drew stale
    responses, and `teacher` the model to distil. With `chunk_tokens`, a judge's scores for chunks of that
    size replace the rewards.
    """
    cfg, own = method.cfg, [each for each in trajectories if each.agent == agent]
    staleness = max([0, *(epoch - 1 - min(each.versions) for each in own if each.versions)])
    method.check_models(decoding, value, reference, behaviour, teacher, stale=staleness > 0)
    scoring = cfg.scoring(decoding)

    # 1. Groups. The responses to one prompt are a group, unless a filter drops it.
    groups = form_groups(own, cfg, agent)
    random.Random(seed).shuffle(groups)
    responses = [member for group in groups for member in group.members]
    loop.expect((len(group.members) for group in groups), "groups")

    # 2. Advantages, for each response. In GRPO, A = (reward - the group's mean) / the group's deviation.
    if cfg.penalises_returns and reference:
        advantages = penalised_advantages(policy, reference, method, groups, scoring, loop)
    else:
        advantages = loop.once("advantages", lambda: policy.world.broadcast(method.advantages(groups)))
    # An episode has one return, and each of its turns is a response.
    advantages = by_turn(advantages, responses)

    # 3. Views: which tokens a forward pass hides, and which it scores. An autoregressive response has one
    # view, and under TraceRL a diffusion model's has one for each decoding step. An example is those views of
    # a response that share a forward pass. Each pass over the responses draws its views, and deals whole
    # responses to its optimiser steps. A token's weight makes a step's loss an estimate of the pass's mean.
    examples: list[Example] = []
    steps, weights, step_weights, bonuses = [], [], [], []
    for draw in (draws := method.draws(seed)):
        drawn = policy.measure(method.views(responses, decoding, draw), decoding)
        drawn = [replace(each, index=len(examples) + each.index) for each in drawn]
        dealt = split_steps(method.with_gradient(drawn, advantages), cfg.steps_per_epoch)
        shares = token_weights(drawn, groups, cfg.average_over, method.family, decoding.max_new_tokens)
        scored = sum(each.scored_tokens for each in drawn)
        examples += drawn
        steps += dealt * (cfg.passes // len(draws))
        weights += shares
        step_weights += [share * len(dealt) for share in shares]
        bonuses += [cfg.entropy_coef * len(dealt) / scored for _ in drawn]
    loop.expect(example.scored_tokens for example in examples)
    if not steps and policy.world.leads:
        log.warning("No learning signal: no usable group has unequal rewards. No step is taken.")

    # 4. Log-probabilities without gradient, under each model that the loss compares the policy with. The
    # first step needs no old ones, because the policy has not moved yet. Later ones may use the sampler's.
    gap = LogprobGap(loop, method, responses, decoding, stale=staleness > 0)
    gap.probe(policy, behaviour, responses if steps else own, trains=bool(steps))
    scores_old = (method.needs_old or staleness) and not cfg.reuses_sampler_logprobs
    old = loop.score("old", policy, steps[1:] if scores_old else [], scoring)
    frozen = {
        f"{name}_logprobs": loop.score(name, model, steps, scoring)
        for name, model in (("reference", reference), ("teacher", teacher))
        if model
    }
    # Older weights score their responses again, unless the sampler's record is of these very views.
    rescored = None
    if staleness and behaviour and not cfg.replays_exactly(method.family, decoding):
        rescored = loop.score("behaviour", behaviour, steps, scoring)

    metrics: Metrics = {"staleness": float(staleness), "groups_used": method.groups_used(groups, advantages)}
    token_advantages = None
    if value:
        # The advantages so far are the value model's rewards. It trains first, and GAE gives new ones.
        token_advantages, fit = update_value(
            value, method, groups, advantages, examples, weights, decoding, loop, epoch, chunk_tokens
        )
        advantages, metrics = by_position(token_advantages, examples, responses), metrics | fit

    # 5. The loss. By default, with r = exp(logprobs - old_logprobs), a token's is
    #        -min(r A, clip(r, 1 - clip, 1 + clip) A) + KL penalties.
    def loss(batch: Sequence[Example], outputs: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        column = partial(per_token, examples=batch, like=outputs)
        logprobs = outputs[:, 0] if entropy else outputs
        extras = {"entropy": outputs[:, 1]} if "entropy" in method.needs else {}
        old_logprobs = column(old) if batch[0].index in old else logprobs.detach()
        if cfg.reuses_sampler_logprobs and loop.totals.get("steps"):
            old_logprobs = column(sampler_logprobs(batch, responses))
        # A token that older weights drew counts old probability / their probability, up to a cap.
        lag, capped = torch.ones_like(logprobs), torch.zeros_like(logprobs)
        if staleness:
            sampled = rescored or sampler_logprobs(batch, responses)
            lag, capped = staleness_weight(old_logprobs, column(sampled), cfg.lag_cap, cfg.lag_cap_mode)
        tokens = LossBatch(
            logprobs=logprobs,
            old_logprobs=old_logprobs,
            advantages=column(token_advantages or by_scored_token(advantages, batch)),
            staleness_weight=lag,
            **token_indices(batch, groups, method.canvas(decoding), like=outputs),
            **{name: column(scores) for name, scores in frozen.items()} | extras,
        )
        losses, statistics = method.loss(tokens)
        sums = averaged(statistics | {"capped_fraction": capped}) | gap.sums(batch, old_logprobs)
        bonus = (outputs[:, 1] * column(bonuses)).sum() if cfg.entropy_coef else 0
        return (losses * column(step_weights)).sum() - bonus, sums

    # 6. Steps. A loss that pools over several forward passes sees a whole step.
    entropy = "entropy" in method.needs or cfg.entropy_coef > 0
    step = policy.pooled_step if method.pools_across(examples) else policy.step
    for batch in loop.scheduled(steps, [policy]):
        loop.record(step(batch, scoring, loss, entropy))
        gap.check()

    metrics |= dict.fromkeys(method.statistics, 0.0) | loop.means()
    metrics |= {"tokens": loop.totals.get("tokens", 0.0), "logprob_gap": gap.mean()}
    if not steps:
        metrics["entropy"] = probe_entropy(policy, own, scoring)
    places = {id(each): place for place, each in enumerate(trajectories)}
    return UpdateResult(
        metrics, [(places[id(each)], a) for each, a in zip(responses, advantages, strict=True)]
    )
