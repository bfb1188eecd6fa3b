"""Finds where a response reaches one of `decoding.stop`."""

from collections.abc import Sequence
from typing import Any


class StopTexts:
    """A text has no fixed ids, and may end inside a token. So it is matched on decoded text."""

    def __init__(self, texts: Sequence[str], tokenizer: Any) -> None:
        self._texts, self._tokenizer = texts, tokenizer.backend_tokenizer
        # A token has at least one byte. One more is read, since a decoder may strip its first token's space.
        self._reach = 1 + max(len(text.encode()) for text in texts)

    def end(self, tokens: Sequence[int], start: int, new: int) -> int | None:
        """Just past the first of the last `new` tokens to complete a text. A response is from `start`."""
        first = max(start, len(tokens) - new - self._reach)
        if not self._occurs_in(tokens[first:]):
            return None
        ends = range(max(start, len(tokens) - new) + 1, len(tokens) + 1)
        return next(end for end in ends if self._occurs_in(tokens[first:end]))

    def _occurs_in(self, tokens: Sequence[int]) -> bool:
        decoded = self._tokenizer.decode(tokens, skip_special_tokens=False)
        return any(text in decoded for text in self._texts)
