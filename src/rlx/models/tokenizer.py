"""Tokenizers, loaded without a model's own code."""

from pathlib import Path
from typing import Any, TypeAlias

from rlx.errors import RlxError
from rlx.models.adapter import base_of
from rlx.models.files import read_json
from rlx.sampling.decoding import Decoding
from rlx.sampling.stops import StopTexts
from rlx.trajectory import Completion

# A transformers tokenizer. Naming its class here would import transformers.
Tokenizer: TypeAlias = Any


def require_tokenizer_files(folder: Path) -> None:
    if (folder / "tokenizer.json").exists():
        read_json(folder / "tokenizer.json")
    elif not _has_qwen_vocabulary(folder):
        raise RlxError(f"{folder} has no tokenizer.json. Save the model's tokenizer into that folder.")


def load_tokenizer(folder: Path | str) -> Tokenizer:
    folder = base_of(Path(folder))
    require_tokenizer_files(folder)
    # AutoTokenizer reads config.json, and wants to run the code that SDAR's, Dream's or LLaDA's names.
    if (folder / "tokenizer.json").exists():
        from transformers import PreTrainedTokenizerFast

        return PreTrainedTokenizerFast.from_pretrained(folder)
    from transformers import Qwen2Tokenizer

    return Qwen2Tokenizer.from_pretrained(folder)


def require_same_vocabulary(policy: Path, other: Path, role: str = "value") -> None:
    if load_tokenizer(policy).get_vocab() != load_tokenizer(other).get_vocab():
        raise RlxError(
            f"The {role} model reads the policy's token ids, and its tokenizer is another. Set "
            f"trainer.{role}.path to a model with the policy's tokenizer."
        )


def decode(tokenizer: Tokenizer, completion: Completion) -> str:
    """The text that graders read: no stop token and no other special token."""
    tokens = completion.tokens[:-1] if completion.stop_reason == "stop" else completion.tokens
    return tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def stop_texts(decoding: Decoding, tokenizer: Tokenizer, folder: Path) -> StopTexts | None:
    """Without a `tokenizer`, that of the model in `folder` is loaded if it is needed."""
    if not decoding.stop:
        return None
    return StopTexts(decoding.stop, load_tokenizer(folder) if tokenizer is None else tokenizer)


def _has_qwen_vocabulary(folder: Path) -> bool:
    """A bare vocabulary does not say how text is split, so only Qwen's, as in SDAR and Dream, is accepted."""
    if not all((folder / name).exists() for name in ("vocab.json", "merges.txt", "tokenizer_config.json")):
        return False
    kind = str(read_json(folder / "tokenizer_config.json").get("tokenizer_class"))
    return kind.startswith(("Qwen2", "DreamTokenizer"))
