from itertools import count

import pytest
from models.specimens import STOPS, lively_model, random_prompts

from rlx import Decoding, load_policy


@pytest.mark.parametrize("architecture", ["llama", "sdar", "Dream", "llada"])
def test_an_interrupted_completion_is_the_whole_blocks_drawn_so_far(tmp_path, architecture):
    policy = load_policy(lively_model(tmp_path, architecture))
    prompts, decoding = random_prompts([3, 4, 9, 6, 5]), Decoding(max_new_tokens=12, stop_ids=STOPS[:8])
    whole = policy.generate(prompts, decoding, concurrency=4)
    steps = count()
    parts = policy.generate(prompts, decoding, concurrency=4, interrupted=lambda: next(steps) == 6)
    assert any(0 < len(part.tokens) < len(full.tokens) for part, full in zip(parts, whole, strict=True))
    for prompt, part, full in zip(prompts, parts, whole, strict=True):
        length = len(part.tokens)
        assert (part.tokens, part.logprobs) == (full.tokens[:length], full.logprobs[:length])
        if part != full and length and architecture != "llama":
            assert part.stop_reason == "length"
            assert (length + len(prompt) * (architecture == "sdar")) % 4 == 0
