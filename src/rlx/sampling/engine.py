"""Continuous batching: a finished sequence gives its slot to the next that waits."""

from collections import deque
from collections.abc import Sequence

import torch

from rlx.models.network import Network
from rlx.sampling.cache import Cache, Window
from rlx.sampling.decoding import Decoding
from rlx.sampling.drafts import Draft
from rlx.sampling.draw import draw
from rlx.sampling.strategies import Candidate

# Prompt tokens in one pass, counting the padding of its attention.
PREFILL_TOKENS = 4096


@torch.inference_mode()
def complete(
    network: Network, drafts: Sequence[Draft], decoding: Decoding, mask_id: int | None, concurrency: int
) -> None:
    """Decode every draft to its end."""
    if not drafts:
        return
    length = max(draft.limit for draft in drafts)
    cache = Cache(network, min(concurrency, len(drafts)), length, drafts[0].block_size)
    waiting = deque(drafts)
    # running[i] is in slot i.
    running: list[Draft] = []
    while waiting or running:
        _refill(cache, running, waiting)
        _step(network, cache, running, decoding, mask_id)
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


def _step(
    network: Network, cache: Cache, running: list[Draft], decoding: Decoding, mask_id: int | None
) -> None:
    windows = [Window(slot, draft.cached, draft.tokens[draft.cached :]) for slot, draft in enumerate(running)]
    read, offset = [], 0
    for draft, window in zip(running, windows, strict=True):
        read += [offset + position - window.start for position in draft.wanted]
        offset += len(window.tokens)
    hidden = cache.run(windows)[read]
    numbers = [draft.random.random() for draft in running for _ in draft.wanted]
    uniforms = torch.tensor(numbers, dtype=torch.float64, device=hidden.device)
    head = network.lm_head
    candidates: deque[Candidate] = deque()
    for states, chunk in zip(hidden.split(head.rows_at_once), uniforms.split(head.rows_at_once), strict=True):
        candidates += draw(head.logits(states, decoding.temperature), chunk, decoding, mask_id)
    for draft in running:
        draft.advance([candidates.popleft() for _ in draft.wanted])
