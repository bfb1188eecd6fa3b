"""Splits a diffusion model's completion into its tokens, each with the step that committed it."""

from dataclasses import dataclass
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models

from rlx.runs.publish import read_json
from rlx.trajectory import Completion


@dataclass(frozen=True)
class Piece:
    text: str
    # Counted from 1, among the steps that committed anything.
    step: int


def open_tokenizer(folder: Path) -> Tokenizer:
    """Enough of one to decode, without transformers, which would import torch."""
    if (folder / "tokenizer.json").exists():
        return Tokenizer.from_file(str(folder / "tokenizer.json"))
    # Qwen's bare vocabulary, as SDAR and Dream ship it.
    vocabulary = read_json(folder / "vocab.json")
    added = read_json(folder / "tokenizer_config.json").get("added_tokens_decoder", {})
    vocabulary |= {token["content"]: int(number) for number, token in added.items()}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens([AddedToken(token["content"]) for token in added.values()])
    return tokenizer


def pieces(tokenizer: Tokenizer, completion: Completion) -> list[Piece]:
    """Tokens that share a character are one piece, with the last of their steps."""
    order = {step: number for number, step in enumerate(sorted(set(completion.step_map)), 1)}
    stream = decoders.DecodeStream(skip_special_tokens=False)
    found: list[Piece] = []
    held: list[int] = []
    latest = 0
    for token, step in zip(completion.tokens, completion.step_map, strict=True):
        held.append(token)
        latest = max(latest, order[step])
        if (text := stream.step(tokenizer, token)) is not None:
            found.append(Piece(text, latest))
            held, latest = [], 0
    return [*found, Piece(tokenizer.decode(held, skip_special_tokens=False), latest)] if held else found
