"""What every engine checks before it samples. Imports no torch."""

from collections.abc import Sequence

from rlx.errors import RlxError, require
from rlx.models.config import Family
from rlx.sampling.decoding import Decoding
from rlx.seeds import derive_seed


def check_prompts(
    prompts: Sequence[Sequence[int]], decoding: Decoding, family: Family, vocabulary: int
) -> None:
    decoding.check()
    decoding.check_family(family)
    if any(len(prompt) == 0 for prompt in prompts):
        raise RlxError("A prompt is empty. Give each at least one token.")
    check_ids([*prompts, decoding.stop_ids or []], vocabulary)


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
