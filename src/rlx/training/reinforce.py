"""One agent's policy-gradient update on an epoch's graded trajectories."""

from collections.abc import Iterator, Sequence
from typing import Any

from rlx.sampling.decoding import Decoding
from rlx.training.epoch import Epoch, Progress
from rlx.training.trainer import Trainer
from rlx.trajectory import Trajectory


def reinforce(
    trainer: Trainer,
    trajectories: Sequence[Trajectory],
    decoding: Decoding,
    *,
    epoch: int,
    seed: int,
    agent: int = 0,
    value: Trainer | None = None,
    reference: Any = None,
    behaviour: Any = None,
    chunk_tokens: int | None = None,
    resume: dict[str, Any] | None = None,
) -> Iterator[Progress]:
    """Collective. Yields wherever it could be resumed, from a `Progress.snapshot()`."""
    trainer.cfg.check_family(trainer.checkpoint.family)
    if value or reference or behaviour or chunk_tokens:
        raise NotImplementedError
    return Epoch(trainer, [each for each in trajectories if each.agent == agent], decoding, seed).run(resume)
