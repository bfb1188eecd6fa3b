"""How completions are drawn."""

from dataclasses import dataclass


@dataclass(kw_only=True)
class Decoding:
    max_new_tokens: int = 256
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    # None takes the checkpoint's own; an empty list never stops early.
    stop_ids: list[int] | None = None
    seed: int = 0
    block_size: int = 4
    steps_per_block: int = 4
    strategy: str = "low_confidence_dynamic"
    threshold: float = 0.9

    def check(self, key: str = "decoding") -> None:
        raise NotImplementedError
