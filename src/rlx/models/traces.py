"""Which tokens of a response a training pass scores, and at which steps: TraceRL's shrink and post_num."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from rlx.errors import RlxError
from rlx.trajectory import Completion


@dataclass(frozen=True, kw_only=True)
class Replay:
    """The defaults score a response's `tokens` at exactly the steps that committed them."""

    # Consecutive decoding steps that are replayed as one.
    shrink: int = 1
    # The most pad tokens to score; None scores all.
    post_num: int | None = None
    # Whether a full-attention model's pads after the stop token are among them.
    tail_pads: bool = False


@dataclass(frozen=True)
class Trace:
    """Tokens of one response that are scored in the same pass."""

    prompt: Sequence[int]
    # With its steps merged.
    completion: Completion
    # Ascending indices into the tokens, continued by the tail.
    scored: Sequence[int]


def whole_trace(prompt: Sequence[int], completion: Completion) -> Trace:
    return Trace(prompt, completion, range(len(completion.tokens)))


def decoded(completion: Completion) -> tuple[list[int], list[int]]:
    """Every token that a diffusion model committed, and its step."""
    tokens = [*completion.tokens, *completion.tail_tokens]
    steps = [*completion.step_map, *completion.tail_step_map]
    if len(completion.step_map) != len(completion.tokens) or len(steps) != len(tokens):
        raise RlxError("A diffusion model's completion needs one step_map entry for each token.")
    return tokens, steps


def block_traces(
    prompt: Sequence[int], completion: Completion, block_size: int, pad_ids: Collection[int], replay: Replay
) -> list[Trace]:
    """At most one, since rounds share the clean text. Steps merge within a block; pads count by round."""
    if replay.shrink == 1 and replay.post_num is None:
        return [whole_trace(prompt, completion)]
    tokens, steps = decoded(completion)
    rounds: list[int] = []
    for start in range(-(len(prompt) % block_size), len(steps), block_size):
        rounds += _merge(steps[max(start, 0) : start + block_size], replay.shrink)
    scored = []
    pads: Counter[int] = Counter()
    for index in range(len(completion.tokens)):
        if tokens[index] in pad_ids:
            pads[rounds[index]] += 1
            if replay.post_num is not None and pads[rounds[index]] > replay.post_num:
                continue
        scored.append(index)
    merged = [(len(prompt) + index) // block_size * block_size + step for index, step in enumerate(rounds)]
    return [Trace(prompt, _with_steps(completion, merged), scored)] if scored else []


def canvas_traces(
    prompt: Sequence[int], completion: Completion, pad_ids: Collection[int], replay: Replay
) -> list[Trace]:
    """One for each merged step. They share no computation, and together may be far too large for one pass."""
    tokens, steps = decoded(completion)
    steps = _merge(steps, replay.shrink)
    reach = len(tokens) if replay.tail_pads else len(completion.tokens)
    pads = [index for index in range(reach) if tokens[index] in pad_ids]
    text = [index for index, token in enumerate(completion.tokens) if token not in pad_ids]
    rows = defaultdict(list)
    for index in sorted(text + pads[: replay.post_num]):
        rows[steps[index]].append(index)
    merged = _with_steps(completion, steps)
    return [Trace(prompt, merged, rows[step]) for step in sorted(rows)]


def _merge(steps: Sequence[int], shrink: int) -> list[int]:
    merged = {step: rank // shrink for rank, step in enumerate(sorted(set(steps)))}
    return [merged[step] for step in steps]


def _with_steps(completion: Completion, steps: list[int]) -> Completion:
    end = len(completion.tokens)
    return replace(completion, step_map=steps[:end], tail_step_map=steps[end:])
