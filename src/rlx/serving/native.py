"""rlx's own sampler, for every family, in this process."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from rlx.errors import RlxError, require_choice
from rlx.models.loading import load_policy
from rlx.models.network import choose_device
from rlx.models.policy import Policy, PolicyStream
from rlx.models.tokenizer import Tokenizer
from rlx.sampling.decoding import Decoding
from rlx.trajectory import Completion

# An environment variable, as RLX_ATTENTION is.
OFFLOAD = "RLX_OFFLOAD_SAMPLER"


def offloads_only_as_needed() -> bool:
    choice = os.environ.get(OFFLOAD, "always")
    require_choice(OFFLOAD, choice, ("always", "as_needed"))
    return choice == "as_needed"


class NativeSampler:
    """`has_room` says whether the GPU can hold its weights beside the rank's other work."""

    def __init__(
        self,
        weights: Path,
        dtype: str,
        gpus: Sequence[int] | None,
        has_room: Callable[[], bool] = lambda: False,
    ) -> None:
        self._dtype, self._has_room = dtype, has_room
        self._device = choose_device(f"cuda:{gpus[0]}" if gpus and torch.cuda.is_available() else None)
        self._policy: Policy | None = None
        self._resting = False
        self.load(weights)

    @property
    def policy(self) -> Policy:
        if self._policy is None:
            raise RlxError("The sampler has no weights: it was closed, or its last ones failed to load.")
        if self._resting:
            self._policy.network.to(self._device)
            self._resting = False
        return self._policy

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        decoding: Decoding,
        *,
        seeds: Sequence[int] | None = None,
        concurrency: int = 256,
        budgets: Sequence[int] | None = None,
        interrupted: Callable[[], bool] = lambda: False,
        tokenizer: Tokenizer = None,
    ) -> list[Completion]:
        return self.policy.generate(
            prompts,
            decoding,
            seeds=seeds,
            concurrency=concurrency,
            budgets=budgets,
            interrupted=interrupted,
            tokenizer=tokenizer,
        )

    def stream(
        self, decoding: Decoding, tokenizer: Tokenizer, *, concurrency: int, longest: int
    ) -> PolicyStream:
        return PolicyStream(self.policy, decoding, tokenizer, concurrency, longest)

    def load(self, weights: Path) -> None:
        # Let go of the old copy first, so that the device never holds two.
        self._policy, self._resting = None, False
        self._policy = load_policy(Path(weights), self._dtype, self._device)

    def rest(self) -> None:
        if self._policy and self._device.type == "cuda":
            if not (offloads_only_as_needed() and self._has_room()):
                self._policy.network.to("cpu")
                self._resting = True
            torch.cuda.empty_cache()

    def close(self) -> None:
        self._policy = None
        torch.cuda.empty_cache()
