"""Continuous batching: a finished sequence gives its slot to the next that waits."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from rlx.models.network import Network
from rlx.sampling.cache import Cache, Window
from rlx.sampling.decoding import Decoding
from rlx.sampling.drafts import Draft
from rlx.sampling.strategies import Candidate

# Prompt tokens in one pass, counting the padding of its attention.
PREFILL_TOKENS = 4096
# Likewise for a full-attention step, whose windows may be whole canvases.
CANVAS_TOKENS = 16384

# From tempered logits, and a random number for each row, to candidates.
Draw = Callable[[Tensor, Tensor, Decoding], list[Candidate]]


@torch.inference_mode()
def complete(
    network: Network,
    drafts: Sequence[Draft],
    decoding: Decoding,
    draw: Draw,
    concurrency: int,
    interrupted: Callable[[], bool] = lambda: False,
) -> None:
    """Decode every draft to its end, or until `interrupted`, which is asked before each step."""
    if not drafts:
        return
    length = max(draft.limit for draft in drafts)
    block_size = None if drafts[0].full_attention else drafts[0].block_size
    cache = Cache(network, min(concurrency, len(drafts)), length, block_size)
    waiting = deque(drafts)
    # running[i] is in slot i.
    running: list[Draft] = []
    while (waiting or running) and not interrupted():
        _refill(cache, running, waiting)
        windows = [Window(slot, draft.cached, draft.window()) for slot, draft in enumerate(running)]
        for batch in _by_width(windows) if block_size is None else [windows]:
            _step(network, cache, batch, [running[window.slot] for window in batch], decoding, draw)
        if not waiting:
            _compact(cache, running)


def _refill(cache: Cache, running: list[Draft], waiting: deque[Draft]) -> None:
    free = [slot for slot in range(cache.slots) if slot >= len(running) or running[slot].done]
    if not (free and waiting):
        return
    # A prompt is computed once, and copied to the rest of its group.
    holders = {draft.prefix: slot for slot, draft in enumerate(running) if not draft.done}
    prefills, copies = [], []
    for slot in free[: len(waiting)]:
        draft = waiting.popleft()
        running[slot : slot + 1] = [draft]
        if draft.prefix in holders:
            copies.append((holders[draft.prefix], slot, len(draft.prefix)))
        elif draft.prefix:
            holders[draft.prefix] = slot
            prefills.append(Window(slot, 0, draft.prefix))
    if prefills:
        together = max(1, PREFILL_TOKENS // max(len(window.tokens) for window in prefills))
        for first in range(0, len(prefills), together):
            cache.run(prefills[first : first + together])
    for source, target, length in copies:
        cache.copy(source, target, length)
    _compact(cache, running)


def _compact(cache: Cache, running: list[Draft]) -> None:
    """Drop finished drafts, moving the last ones into their slots."""
    for slot in reversed(range(len(running))):
        if running[slot].done:
            last = running.pop()
            if slot < len(running):
                cache.copy(len(running), slot, last.cached)
                running[slot] = last


def _by_width(windows: Sequence[Window]) -> Iterator[list[Window]]:
    """Passes of bounded size, in which no window is padded to more than twice its width."""
    rest = sorted(windows, key=lambda window: -len(window.tokens))
    while rest:
        width = len(rest[0].tokens)
        batch = [
            window for window in rest[: max(1, CANVAS_TOKENS // width)] if 2 * len(window.tokens) >= width
        ]
        rest = rest[len(batch) :]
        yield sorted(batch, key=lambda window: window.slot)


def _step(
    network: Network, cache: Cache, windows: list[Window], drafts: list[Draft], decoding: Decoding, draw: Draw
) -> None:
    read, offset = [], 0
    for draft, window in zip(drafts, windows, strict=True):
        read += [offset + position - draft.shift - window.start for position in draft.wanted]
        offset += len(window.tokens)
    numbers = [draft.random.random() for draft in drafts for _ in draft.wanted]
    head = network.lm_head
    # Sent before the pass, since a copy from the host waits for the device.
    uniforms = torch.tensor(numbers, dtype=torch.float64, device=head.weight.device)
    rows = torch.tensor(read, device=head.weight.device)
    hidden = cache.run(windows)[rows]
    candidates: deque[Candidate] = deque()
    for states, chunk in zip(hidden.split(head.rows_at_once), uniforms.split(head.rows_at_once), strict=True):
        candidates += draw(head.logits(states, decoding.temperature), chunk, decoding)
    for draft in drafts:
        draft.advance([candidates.popleft() for _ in draft.wanted])
