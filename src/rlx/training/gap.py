"""How far the trainer's log-probabilities lie from the sampler's."""

from collections.abc import Sequence

import numpy as np

from rlx.errors import RlxError
from rlx.models.traces import Replay, Trace
from rlx.sampling.decoding import Decoding
from rlx.training.batching import Example
from rlx.training.epoch import Epoch, Scores
from rlx.training.scorer import Scorer
from rlx.trajectory import Trajectory

# The most responses in a probe, and the most rows of theirs under full attention.
_PROBE_RESPONSES = 32
_PROBE_EXAMPLES = 256


def sampled_logprobs(trace: Trace) -> np.ndarray:
    """The sampler's, for the scored tokens before the tail, for which it keeps none."""
    end = len(trace.completion.tokens)
    return np.array([trace.completion.logprobs[place] for place in trace.scored if place < end])


def count_gap(epoch: Epoch, examples: Sequence[Example], logprobs: Scores, name: str = "gap") -> None:
    """Add examples to this rank's sums. Their rows must be what the sampler saw."""
    for example in examples:
        sampled = sampled_logprobs(example.trace)
        epoch.sums[name] += float(np.abs(logprobs[example.index][: len(sampled)] - sampled).sum())
        epoch.sums[f"{name}_tokens"] += len(sampled)


def add_probe(
    epoch: Epoch, policy: Scorer, responses: Sequence[Trajectory], decoding: Decoding, name: str = "gap"
) -> None:
    """Replay a few responses step by step, where training does not, or not with these weights."""
    ordered = sorted(responses, key=lambda each: (each.task, each.turn, each.joint))
    pairs = [(each.prompt_ids, each.completion) for each in ordered if each.completion.tokens]
    examples = policy.measure(pairs[:: len(pairs) // _PROBE_RESPONSES + 1], decoding, Replay())
    # At random, since a stride could fall on the first step of every block, where no cache is stale.
    chosen = np.random.default_rng(0).permutation(len(examples))[:_PROBE_EXAMPLES]
    examples = [examples[index] for index in sorted(chosen)]

    def probe() -> None:
        count_gap(epoch, policy.world.share(examples), epoch.score(policy, examples), name)

    epoch.add(name, examples, probe)


def logprob_gap(epoch: Epoch, limit: float | None, name: str = "gap") -> float:
    """The mean so far, which may not exceed `limit`."""
    gap = epoch.totals[name] / max(epoch.totals[f"{name}_tokens"], 1)
    if limit is not None and not gap <= limit:
        raise RlxError(
            f"The sampler's log-probabilities differ from the trainer's by {gap:.3g} nats a token, although "
            "both should have the same weights. The responses did not come from the policy being trained. "
            f"Check the sampler's engine, weights and dtype, or raise trainer.max_logprob_gap from {limit}."
        )
    return gap
