"""Text in and text out: how a model is asked, and how its reply is read. Imports no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from rlx.data.task import Kind, Task
from rlx.errors import RlxError
from rlx.models.config import PromptConfig
from rlx.models.prompts import encode_prompt
from rlx.models.tokenizer import Tokenizer
from rlx.sampling.decoding import Decoding

Messages = Sequence[Mapping[str, str]]
# Stands for a token that is still masked.
MASKED = "░"


@dataclass(frozen=True, kw_only=True)
class Usage:
    """How a model was trained to be used."""

    prompt: PromptConfig = field(default_factory=lambda: PromptConfig(format="auto"))
    decoding: Decoding = field(default_factory=Decoding)
    # Which of the prompt's instructions a question gets.
    kind: Kind = "text"
    # The files of a decoding strategy of the user's, by path.
    sources: Mapping[str, str] = field(default_factory=dict)

    def encode(self, tokenizer: Tokenizer, asked: str | Messages) -> list[int]:
        turns = [{"role": "user", "content": asked}] if isinstance(asked, str) else asked
        if not (isinstance(turns, Sequence) and turns and all(map(_is_turn, turns))):
            raise RlxError(
                'chat takes one text, or one list of messages such as {"role": "user", "content": "Hello"}.'
            )
        return encode_prompt(
            tokenizer, self.prompt, Task(id="", kind=self.kind, messages=list(map(dict, turns)))
        )


def _is_turn(turn: object) -> bool:
    return isinstance(turn, Mapping) and all(isinstance(turn.get(key), str) for key in ("role", "content"))


def unfinished_text(tokenizer: Tokenizer, tokens: Sequence[int], mask_id: int | None) -> str:
    runs = [(masked, list(run)) for masked, run in groupby(tokens, lambda token: token == mask_id)]
    return "".join(
        MASKED * len(run) if masked else tokenizer.decode(run, skip_special_tokens=True)
        for masked, run in runs
    )
