"""How far the trainer's log-probabilities lie from the sampler's. A wide gap means the wrong weights."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from rlx.algorithms.method import Method
from rlx.algorithms.replay import replayed
from rlx.errors import RlxError
from rlx.sampling.decoding import Decoding
from rlx.training.examples import Example, Scores, per_token
from rlx.training.loop import StepLoop
from rlx.training.scorer import Scorer
from rlx.trajectory import Trajectory

# The most responses in a probe, and the most views of theirs under full attention.
_PROBE_RESPONSES = 32
_PROBE_EXAMPLES = 256


def sampler_logprobs(examples: Sequence[Example], responses: Sequence[Trajectory]) -> Scores:
    """NaN past the stop token, where the sampler keeps none."""
    used = {example.response for example in examples}
    kept = {number: np.array([*responses[number].completion.logprobs, np.nan]) for number in used}
    return {each.index: kept[each.response].take(each.positions, mode="clip") for each in examples}


def probe_entropy(model: Scorer, among: Sequence[Trajectory], decoding: Decoding) -> float:
    """Collective. For an epoch that takes no step, in which to measure it."""
    scores = model.score(_few_steps(model, among, decoding)[1], decoding, entropy=True)
    return float(np.concatenate([scores[each] for each in sorted(scores)])[:, 1].mean()) if scores else 0.0


def _few_steps(
    model: Scorer, among: Sequence[Trajectory], decoding: Decoding
) -> tuple[list[Trajectory], list[Example]]:
    """Some of the responses, and some of the decoding steps that wrote them."""
    written = [each for each in among if each.completion.tokens]
    written.sort(key=lambda each: (each.task, each.turn, each.joint))
    written = written[:: len(written) // _PROBE_RESPONSES + 1]
    examples = replayed(model, [(each.prompt_ids, each.completion) for each in written], decoding)
    # At random, since a stride could fall on the first step of every block, where no cache is stale.
    chosen = np.random.default_rng(0).permutation(len(examples))[:_PROBE_EXAMPLES]
    return written, [examples[index] for index in sorted(chosen)]


class LogprobGap:
    """Measured in training where the views are the sampler's steps, and otherwise on a probe."""

    def __init__(
        self, loop: StepLoop, method: Method, responses: Sequence[Trajectory], decoding: Decoding, stale: bool
    ) -> None:
        self._loop, self._responses, self._decoding, self._stale = loop, responses, decoding, stale
        self._replays_steps = method.cfg.replays_steps
        self._first_step_only = method.cfg.reuses_sampler_logprobs
        self._limit = method.cfg.max_logprob_gap if method.family.samples_exactly(decoding) else None

    def probe(
        self, policy: Scorer, behaviour: Scorer | None, among: Sequence[Trajectory], trains: bool
    ) -> None:
        """Collective. Stale responses are held against the weights that should have drawn them."""
        if self._stale and behaviour and self._limit is not None:
            self._probe("stale_gap", behaviour, among)
        if not (trains and self._replays_steps):
            self._probe("gap", policy, among)
        self.check()

    def sums(self, batch: Sequence[Example], old_logprobs: Tensor) -> dict[str, Tensor]:
        """For a step to add to the loop's totals."""
        # Where later steps take the sampler's numbers as the old ones, they have nothing to compare.
        if not self._replays_steps or (self._first_step_only and self._loop.totals.get("steps")):
            return {}
        sampled = per_token(sampler_logprobs(batch, self._responses), batch, old_logprobs)
        return {"gap": (old_logprobs - sampled).abs().nan_to_num(), "gap_tokens": ~sampled.isnan()}

    def mean(self, name: str = "gap") -> float:
        return self._loop.totals.get(name, 0.0) / max(self._loop.totals.get(f"{name}_tokens", 0), 1)

    def check(self) -> None:
        gap = self.mean("stale_gap" if self._stale else "gap")
        if self._limit is not None and not gap <= self._limit:
            raise RlxError(
                f"The sampler's log-probabilities differ from the trainer's by {gap:.3g} nats a token, "
                "although both should have the same weights. The responses did not come from the policy "
                "being trained. Check the sampler's engine, weights and dtype, or raise "
                f"trainer.max_logprob_gap from {self._limit}."
            )

    def _probe(self, name: str, model: Scorer, among: Sequence[Trajectory]) -> None:
        totals = self._loop.totals
        if name in totals or totals.get("steps"):
            return
        written, examples = _few_steps(model, among, self._decoding)
        scores = self._loop.score(f"{name} probe", model, [examples], self._decoding)
        sampled = sampler_logprobs(examples, written)
        totals[name] = sum(float(np.abs(scores[index] - own).sum()) for index, own in sampled.items())
        totals[f"{name}_tokens"] = sum(map(len, sampled.values()))
