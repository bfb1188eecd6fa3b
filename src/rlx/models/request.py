"""What every engine checks before it samples. Imports no torch."""

from collections.abc import Mapping, Sequence, Sized

from rlx.errors import RlxError, require
from rlx.models.family import Family
from rlx.sampling.decoding import Decoding
from rlx.seeds import derive_seed


def check_prompts(
    prompts: Sequence[Sequence[int]], decoding: Decoding, family: Family, vocabulary: int
) -> None:
    require_ids(prompts)
    decoding.check()
    family.check_decoding(decoding)
    if any(len(prompt) == 0 for prompt in prompts):
        raise RlxError("A prompt is empty. Give each at least one token.")
    check_ids([*prompts, decoding.stop_ids or []], vocabulary)


def require_ids(prompts: Sequence[Sequence[int]]) -> None:
    for prompt in [prompts] if isinstance(prompts, str) else prompts:
        if isinstance(prompt, str | Mapping) or not isinstance(prompt, Sized) or _has_text(prompt):
            raise RlxError(
                "Prompts are lists of token ids, such as [[1, 2, 3]]. For text, use policy.chat(text)."
            )


def _has_text(prompt: Sequence[object]) -> bool:
    return bool(len(prompt)) and isinstance(prompt[0], str | Mapping)


def check_ids(sequences: Sequence[Sequence[int]], vocabulary: int) -> None:
    for ids in sequences:
        if len(ids) and not 0 <= min(ids) <= max(ids) < vocabulary:
            raise RlxError(
                f"Token ids run from {min(ids)} to {max(ids)}, but the model's vocabulary has {vocabulary}. "
                "Use the model's own tokenizer and stop ids."
            )


def seeds_for(count: int, decoding: Decoding, seeds: Sequence[int] | None) -> Sequence[int]:
    if seeds is None:
        return [derive_seed(decoding.seed, index) for index in range(count)]
    require(len(seeds) == count, "len(seeds)", len(seeds), "the number of prompts")
    return seeds


def budgets_for(count: int, decoding: Decoding, budgets: Sequence[int] | None) -> Sequence[int]:
    if budgets is None:
        return [decoding.max_new_tokens] * count
    fit = len(budgets) == count and min(budgets, default=1) >= 1
    require(fit, "budgets", budgets, "at least 1 for each prompt")
    return budgets
