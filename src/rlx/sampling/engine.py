"""Continuous batching: a finished sequence gives its slot to the next that waits."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rlx import meter
from rlx.sampling.cache import Cache, Window
from rlx.sampling.decoding import Decoding
from rlx.sampling.draw import Draw, draw_for
from rlx.sampling.groups import Groups, groups_of
from rlx.sampling.network import Decoder
from rlx.sampling.sequence import Candidate, SequenceState

# Prompt tokens in one pass, counting the padding of its attention.
PREFILL_TOKENS = 4096
# Likewise for a full-attention step, whose windows may be whole canvases.
CANVAS_TOKENS = 16384


class SavedKeys(NamedTuple):
    """A finished sequence's part of the cache, for a later one that begins with the same tokens."""

    tokens: tuple[int, ...]
    states: Tensor


class BatchDecoder:
    """Sequences may be added between any two steps. Those of one conversation share a key.

    The cache grows as they need, so it makes room for `longest` tokens only if one gets that far.
    With `groups`, which describes all that will be added, it may store each prompt once.
    """

    def __init__(
        self,
        network: Decoder,
        decoding: Decoding,
        concurrency: int,
        longest: int,
        saves_keys: bool = False,
        groups: Groups | None = None,
    ) -> None:
        assert not (saves_keys and groups)
        self._network, self._decoding, self._groups = network, decoding, groups
        self._concurrency, self._longest, self._saves_keys = concurrency, longest, saves_keys
        self._cache: Cache | None = None
        self._waiting: deque[SequenceState] = deque()
        # The one at i is in slot i.
        self._running: list[SequenceState] = []
        self._keys: dict[SequenceState, int] = {}
        self._saved: dict[int, SavedKeys] = {}

    @property
    def busy(self) -> bool:
        return bool(self._keys)

    def add(self, key: int, sequence: SequenceState) -> None:
        self._waiting.append(sequence)
        self._keys[sequence] = key

    def forget(self, key: int) -> None:
        self._saved.pop(key, None)

    @torch.inference_mode()
    def step(self) -> dict[int, SequenceState]:
        """Returns the sequences that it finished, by key."""
        running, cache = self._running, self._refill()
        windows = [Window(slot, sequence.cached, sequence.window()) for slot, sequence in enumerate(running)]
        draw = draw_for(running[0])
        for batch in _by_width(windows) if running[0].full_attention else [windows]:
            _step(self._network, cache, batch, [running[each.slot] for each in batch], self._decoding, draw)
        finished = {}
        for slot, sequence in enumerate(running):
            if sequence.done:
                finished[key := self._keys.pop(sequence)] = sequence
                # Under full attention, later tokens change every key.
                if self._saves_keys and not sequence.full_attention and len(self._saved) < cache.slots:
                    length = sequence.cached
                    self._saved[key] = SavedKeys(tuple(sequence.tokens[:length]), cache.read(slot, length))
        meter.add("sequences", len(finished))
        return finished

    def _refill(self) -> Cache:
        running, waiting, cache = self._running, self._waiting, self._cache_with_room()
        free = [slot for slot in range(cache.slots) if slot >= len(running) or running[slot].done]
        # A prompt is computed once, for its whole group.
        others = enumerate(running) if free and waiting else ()
        holders = {sequence.prefix: slot for slot, sequence in others if not sequence.done}
        prefills, copies = [], []
        for slot in free:
            if not waiting or waiting[0].limit > cache.length:
                break
            prefix = waiting[0].prefix
            if prefix not in holders and not cache.reserve_prompt(slot, len(prefix), holders.values()):
                break
            sequence = waiting.popleft()
            running[slot : slot + 1] = [sequence]
            saved = self._saved.pop(self._keys[sequence], None)
            if prefix in holders:
                copies.append((holders[prefix], slot, len(prefix)))
            elif prefix:
                holders[prefix] = slot
                if (known := _restore(cache, slot, sequence, saved)) < len(prefix):
                    prefills.append(Window(slot, known, prefix[known:]))
        if prefills:
            together = max(1, PREFILL_TOKENS // max(len(window.tokens) for window in prefills))
            for first in range(0, len(prefills), together):
                cache.run(prefills[first : first + together])
        for source, target, length in copies:
            cache.copy(source, target, length)
        _compact(cache, running)
        return cache

    def _cache_with_room(self) -> Cache:
        """A sequence that is too long for the cache waits until it is empty, and then gets a larger one."""
        waiting, running = self._waiting, self._running
        fits = self._cache and not (waiting and waiting[0].limit > self._cache.length)
        if not fits and all(sequence.done for sequence in running):
            running.clear()
            # Let go of the old one first, so that the device never holds two.
            self._cache, needed = None, max(sequence.limit for sequence in waiting)
            length = max(needed, min(2 * needed, self._longest))
            block_size = None if waiting[0].full_attention else waiting[0].block_size
            copies = 2 if self._saves_keys and block_size else 1
            self._cache = Cache(self._network, self._concurrency, length, block_size, copies, self._groups)
        assert self._cache
        return self._cache


def complete(
    network: Decoder,
    sequences: Sequence[SequenceState],
    decoding: Decoding,
    concurrency: int,
    interrupted: Callable[[], bool] = lambda: False,
) -> None:
    """Decode every sequence to its end, or until `interrupted`, which is asked before each step."""
    longest = max((sequence.limit for sequence in sequences), default=0)
    decoder = BatchDecoder(
        network, decoding, min(concurrency, len(sequences)), longest, groups=groups_of(sequences)
    )
    for key, sequence in enumerate(sequences):
        decoder.add(key, sequence)
    while decoder.busy and not interrupted():
        decoder.step()


def _restore(cache: Cache, slot: int, sequence: SequenceState, saved: SavedKeys | None) -> int:
    """Write the saved keys that are exactly the sequence's own into its slot. Returns how many tokens'."""
    prefix = sequence.prefix
    if saved is None or (len(prefix) - len(saved.tokens)) % sequence.block_size:
        return 0
    known = min(len(prefix), len(saved.tokens))
    if prefix[:known] != saved.tokens[:known]:
        return 0
    cache.write(slot, saved.states[:, :, :, :known])
    return known


def _compact(cache: Cache, running: list[SequenceState]) -> None:
    """Drop finished sequences, moving the last ones into their slots."""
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
    network: Decoder,
    cache: Cache,
    windows: list[Window],
    sequences: list[SequenceState],
    decoding: Decoding,
    draw: Draw,
) -> None:
    read, offset = [], 0
    for sequence, window in zip(sequences, windows, strict=True):
        read += [offset + position - sequence.shift - window.start for position in sequence.wanted]
        offset += len(window.tokens)
    numbers = [sequence.random.random() for sequence in sequences for _ in sequence.wanted]
    head = network.lm_head
    # Sent before the pass, since a copy from the host waits for the device.
    uniforms = torch.tensor(numbers, dtype=torch.float64, device=head.weight.device)
    rows = torch.tensor(read, device=head.weight.device)
    hidden = cache.run(windows)[rows]
    candidates: deque[Candidate] = deque()
    for states, chunk in zip(hidden.split(head.rows_at_once), uniforms.split(head.rows_at_once), strict=True):
        candidates += draw(head.logits(states, decoding.temperature), chunk, decoding)
    for sequence in sequences:
        sequence.advance([candidates.popleft() for _ in sequence.wanted])
