"""Feeds vLLM's process its requests a few steps at a time, and gathers their tokens."""

import math
import uuid
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from rlx import meter
from rlx.errors import RlxError
from rlx.models.checkpoint import Checkpoint
from rlx.models.request import check_prompts
from rlx.models.tokenizer import Tokenizer, stop_texts
from rlx.sampling.decoding import Decoding
from rlx.trajectory import Completion

# More would spare a few messages, and keep new requests and stop texts waiting.
_STEPS_AT_ONCE = 8


class VllmStream:
    """A `TurnStream`. vLLM's own prefix cache keeps a conversation's keys."""

    def __init__(
        self,
        call: Callable[..., Any],
        checkpoint: Checkpoint,
        decoding: Decoding,
        tokenizer: Tokenizer,
        concurrency: int,
        max_tokens: int,
    ) -> None:
        check_prompts([], decoding, checkpoint.family, checkpoint.vocabulary)
        self._call, self._checkpoint, self._decoding = call, checkpoint, decoding
        self._concurrency, self._max_tokens = concurrency, max_tokens
        self._stop_ids = checkpoint.stop_ids(decoding)
        self._stop_texts = stop_texts(decoding, tokenizer, checkpoint.folder)
        self.unfinished: dict[int, Completion] = {}
        self._waiting: deque[tuple[int, list[int], int, int]] = deque()
        # Each request's key and budget, by the name that vLLM knows it by.
        self._running: dict[str, tuple[int, int]] = {}
        # Those that met a stop text, which vLLM does not see.
        self._stopped: list[str] = []
        call(
            call="begin",
            temperature=decoding.temperature,
            top_k=decoding.top_k,
            top_p=decoding.top_p,
            stop_token_ids=self._stop_ids,
        )

    def add(self, key: int, prompt: Sequence[int], seed: int, budget: int) -> None:
        check_prompts([prompt], self._decoding, self._checkpoint.family, self._checkpoint.vocabulary)
        if len(prompt) + budget > self._max_tokens:
            raise RlxError(
                f"A prompt and its completion may reach {len(prompt) + budget} tokens, and so exceed the "
                f"{self._max_tokens} that vLLM holds. Lower max_new_tokens or max_prompt_tokens."
            )
        self.unfinished[key] = Completion(tokens=[])
        # vLLM reads -1 as no seed.
        self._waiting.append((key, list(map(int, prompt)), int(seed) % 2**63, budget))

    def step(self) -> dict[int, Completion]:
        added = []
        while self._waiting and len(self._running) < self._concurrency:
            key, prompt, seed, budget = self._waiting.popleft()
            self._running[name := uuid.uuid4().hex] = key, budget
            added.append((name, prompt, seed, budget))
        results = self._call(call="step", add=added, abort=self._stopped, steps=_STEPS_AT_ONCE)
        self._stopped, finished = [], {}
        for name, (tokens, logprobs) in results.items():
            key, budget = self._running[name]
            completion = self._extend(self.unfinished[key], tokens, logprobs)
            if completion.stop_reason != "length" or len(completion.tokens) >= budget:
                finished[key] = self.unfinished.pop(key)
                del self._running[name]
                self._stopped += [name] * (completion.stop_reason == "stop_text")
        meter.add("sequences", len(finished))
        return finished

    def forget(self, key: int) -> None:
        pass

    def _extend(self, completion: Completion, tokens: list[int], logprobs: list[float]) -> Completion:
        if not math.isfinite(sum(logprobs)):
            raise RlxError(
                "vLLM gave non-finite log-probabilities. The weights are damaged or training diverged: "
                "check the checkpoint, or lower trainer.lr."
            )
        before = len(completion.tokens)
        completion.tokens += tokens
        completion.logprobs += logprobs
        end = self._stop_texts.end(completion.tokens, 0, len(tokens)) if self._stop_texts else None
        if end:
            del completion.tokens[end:], completion.logprobs[end:]
            completion.stop_reason = "stop_text"
        if tokens and completion.tokens[-1] in self._stop_ids:
            completion.stop_reason = "stop"
        completion.step_map += range(before + 1, len(completion.tokens) + 1)
        return completion
