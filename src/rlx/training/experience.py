"""What an agent trains on in one epoch: its groups, their responses' rows, and each row's weight."""

import random
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, groupby

import numpy as np
from torch import Tensor

from rlx.models.traces import RandomMasks, Replay
from rlx.sampling.decoding import Decoding
from rlx.seeds import derive_seed
from rlx.training.advantages import Group, group_advantages
from rlx.training.batching import Example, split_evenly
from rlx.training.config import TrainerConfig
from rlx.training.losses import token_weights
from rlx.training.scorer import Scorer

# By the index of an example: one number for all its scored tokens, or one for each.
ByExample = Sequence[float] | Mapping[int, np.ndarray]


class Experience:
    """The same on every rank. Making one is collective."""

    def __init__(self, policy: Scorer, groups: Sequence[Group], decoding: Decoding, seed: int) -> None:
        self.cfg = policy.cfg
        self.family = policy.checkpoint.family
        self.decoding = decoding
        self.groups = list(groups)
        random.Random(seed).shuffle(self.groups)
        self.responses = [member for group in self.groups for member in group.members]
        pairs = [(each.prompt_ids, each.completion) for each in self.responses]
        self.examples = policy.measure(pairs, decoding, replay_for(self.cfg, seed))
        # A response with nothing to score is missing here.
        self.examples_of = {
            response: list(parts) for response, parts in groupby(self.examples, lambda each: each.response)
        }
        sizes = [len(group.members) for group in self.groups]
        self.weights = token_weights(self.examples, sizes, self.cfg, self.family, decoding.max_new_tokens)

    def advantages(self, penalties: Mapping[int, float] | None = None) -> list[float]:
        """Each response's advantage in its group, after any penalty is taken from its return."""
        costs = ((penalties or {}).get(response, 0.0) for response in range(len(self.responses)))
        returns = [[each - next(costs) for each in group.returns] for group in self.groups]
        return list(chain(*group_advantages(returns, self.cfg.baseline, self.cfg.advantage_scale)))

    def split(self, steps: int, wanted: Callable[[int], bool] = lambda _: True) -> list[list[Example]]:
        """The examples of the wanted responses, for at most `steps` optimiser steps. No response is cut."""
        responses = [parts for response, parts in self.examples_of.items() if wanted(response)]
        return [list(chain(*share)) for share in split_evenly(responses, min(steps, len(responses)))]

    def step_weights(self, steps: int) -> list[float]:
        """By example, such that the mean of the steps' losses is the epoch's loss."""
        return [weight.token * steps for weight in self.weights]


def replay_for(cfg: TrainerConfig, seed: int) -> Replay:
    masks = None
    if cfg.masking != "trace":
        masks = RandomMasks(
            rates=(cfg.lower_p, cfg.upper_p),
            count=cfg.mask_times_per_sample,
            coupled=cfg.masking == "coupled",
            seed=derive_seed(seed, "masks"),
        )
    return Replay(shrink=cfg.shrink, post_num=cfg.post_num, tail_pads=True, masks=masks)


def per_token(values: ByExample, batch: Sequence[Example], like: Tensor) -> Tensor:
    """`values` for a micro-batch's scored tokens, end to end."""
    parts = [np.full(len(example.trace.scored), values[example.index]) for example in batch]
    return like.new_tensor(np.concatenate(parts))
