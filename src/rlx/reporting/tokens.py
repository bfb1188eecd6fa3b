"""Splits a diffusion model's completion into its tokens, each with the step that committed it."""

from dataclasses import dataclass
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models

from rlx.runs.manifest import read_json
from rlx.trajectory import Completion
from rlx.tree import grouped


@dataclass(frozen=True)
class Piece:
    text: str
    # Both count from 1, among the steps that committed anything.
    step: int
    step_in_block: int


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


def pieces(tokenizer: Tokenizer, completion: Completion, block_size: int, start: int) -> list[Piece]:
    """`start` is the first token's place in its block. Tokens that share a character are one piece."""
    order = {step: number for number, step in enumerate(sorted(set(completion.step_map)), 1)}
    steps = [order[step] for step in completion.step_map]
    opening: dict[int, int] = {}
    for places in grouped(range(len(steps)), lambda place: (start + place) // block_size).values():
        opening |= dict.fromkeys(places, min(steps[place] for place in places))

    stream = decoders.DecodeStream(skip_special_tokens=False)
    found: list[Piece] = []
    held: list[int] = []
    for place, token in enumerate(completion.tokens):
        held.append(place)
        text = stream.step(tokenizer, token)
        if text is None and place == len(steps) - 1:
            text = tokenizer.decode(completion.tokens[held[0] :], skip_special_tokens=False)
        if text is not None:
            last = max(held, key=steps.__getitem__)
            found.append(Piece(text, steps[last], steps[last] - opening[last] + 1))
            held = []
    return found
