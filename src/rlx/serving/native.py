"""rlx's own sampler, for every family, in this process."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from rlx.errors import RlxError
from rlx.models.loading import load_policy
from rlx.models.network import choose_device
from rlx.models.policy import Policy
from rlx.sampling.decoding import Decoding
from rlx.trajectory import Completion


class NativeSampler:
    def __init__(self, weights: Path, dtype: str, gpus: Sequence[int] | None) -> None:
        self._dtype = dtype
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
    ) -> list[Completion]:
        return self.policy.generate(
            prompts, decoding, seeds=seeds, concurrency=concurrency, budgets=budgets, interrupted=interrupted
        )

    def load(self, weights: Path) -> None:
        # Let go of the old copy first, so that the device never holds two.
        self._policy, self._resting = None, False
        self._policy = load_policy(Path(weights), self._dtype, self._device)

    def rest(self) -> None:
        if self._policy and self._device.type == "cuda":
            self._policy.network.to("cpu")
            self._resting = True
            torch.cuda.empty_cache()

    def close(self) -> None:
        self._policy = None
        torch.cuda.empty_cache()
