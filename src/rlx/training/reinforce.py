"""One agent's policy-gradient update on an epoch's graded trajectories."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

from rlx.sampling.decoding import Decoding
from rlx.training.advantages import group_advantages, select_groups
from rlx.training.batching import Example
from rlx.training.epoch import Epoch, Progress
from rlx.training.experience import ByExample, Experience
from rlx.training.gap import add_probe, logprob_gap
from rlx.training.policy_update import PolicyUpdate
from rlx.training.scorer import Scorer
from rlx.training.trainer import Trainer
from rlx.training.value.update import ValueUpdate
from rlx.trajectory import Trajectory

log = logging.getLogger(__name__)


def reinforce(
    trainer: Trainer,
    trajectories: Sequence[Trajectory],
    decoding: Decoding,
    *,
    epoch: int,
    seed: int,
    agent: int = 0,
    value: Trainer | None = None,
    reference: Scorer | None = None,
    behaviour: Scorer | None = None,
    chunk_tokens: int | None = None,
    resume: dict[str, Any] | None = None,
) -> Iterator[Progress]:
    """Collective. Yields wherever it could be resumed, from a `Progress.snapshot()` and both trainers.

    `reference` is the frozen epoch 0. `behaviour` has the stale weights that drew the responses, and is
    needed unless `replays_exactly`. If it is given, the sampler is checked against it. With `chunk_tokens`,
    the rewards are the responses' `chunk_scores`.
    """
    cfg, family = trainer.cfg, trainer.checkpoint.family
    cfg.check_family(family)
    experience = Experience(trainer, select_groups(trajectories, cfg, agent), decoding, seed)
    steps, groups_used = _plan_steps(experience)
    responses = experience.responses if steps else [each for each in trajectories if each.agent == agent]
    lag = max([0, *(epoch - 1 - min(each.versions) for each in responses if each.versions)])
    if (value is not None) != cfg.value.enabled or (chunk_tokens is not None and value is None):
        raise ValueError("A value model goes with value.enabled, and process rewards need one.")
    if cfg.needs_reference and reference is None:
        raise ValueError("reference_kl_coef needs the reference model.")
    exact = cfg.replays_exactly(family, decoding)
    if lag and behaviour is None and not exact:
        raise ValueError(
            "These rows are not the sampler's, so stale responses need the weights that drew them."
        )
    if not steps and trainer.world.leads:
        log.warning("No learning signal: no usable group has unequal rewards. No step is taken.")
    if cfg.kl_coef and cfg.steps_per_epoch == 1 and epoch == 1 and trainer.world.leads:
        log.warning("trainer.kl_coef does nothing in an epoch of one step. See trainer.reference_kl_coef.")

    work = Epoch(trainer.world, decoding)
    reference = reference if cfg.needs_reference else None
    policy = PolicyUpdate(
        work,
        trainer,
        experience,
        steps,
        stale=lag > 0,
        reference=reference,
        behaviour=None if exact else behaviour,
    )

    limit = cfg.max_logprob_gap if cfg.gap_is_rounding(family, decoding) else None

    def outcomes() -> list[float]:
        return experience.advantages(policy.penalties())

    def advantages() -> ByExample:
        if critic is not None:
            return critic.advantages()
        by_response = outcomes()
        return [by_response[example.response] for example in experience.examples]

    def metrics() -> dict[str, float]:
        logprob_gap(work, limit, "stale_gap" if lag else "gap")
        own = {"logprob_gap": logprob_gap(work, None), "staleness": float(lag), "groups_used": groups_used}
        return policy.metrics() | own | (critic.metrics() if critic else {})

    critic = None if value is None else ValueUpdate(work, value, experience, outcomes, chunk_tokens)
    if lag and behaviour is not None and limit is not None:
        add_probe(work, behaviour, responses, decoding, "stale_gap")
    if not (steps and cfg.replays_steps):
        add_probe(work, trainer, responses, decoding)
    policy.add_scoring()
    if critic is not None:
        critic.add_scoring()
        if (epoch - 1) % cfg.value.train_every == 0:
            critic.add_steps()
    policy.add_steps(advantages)
    return work.run(metrics, resume)


def _plan_steps(experience: Experience) -> tuple[list[list[Example]], float]:
    """The examples of each of the policy's steps, and the number of groups that have a signal."""
    cfg, groups = experience.cfg, experience.groups
    if cfg.value.enabled or cfg.needs_reference:
        # These give a gradient even where rewards are equal.
        return experience.split(cfg.steps_per_epoch), float(len(groups))
    by_group = group_advantages([group.returns for group in groups], cfg.baseline, cfg.advantage_scale)
    used = sum(map(any, by_group))
    advantages = [advantage for group in by_group for advantage in group]
    # Without a KL term, a response of no advantage has no gradient. It only counts in the weights.
    steps = experience.split(cfg.steps_per_epoch, lambda response: bool(advantages[response] or cfg.kl_coef))
    return steps if used else [], float(used)
