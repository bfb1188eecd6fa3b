from dataclasses import replace

import pytest
from models.specimens import MASK, STOPS, lively_model, random_prompts

from rlx import Decoding, load_policy
from rlx.sampling import engine


@pytest.fixture(scope="module", params=["sdar", "llama"])
def policy(request, tmp_path_factory):
    return load_policy(lively_model(tmp_path_factory.mktemp("model"), request.param))


@pytest.mark.parametrize("concurrency", [2, 5, 64])
def test_a_completion_depends_on_its_seed_and_not_on_its_neighbours(policy, concurrency, monkeypatch):
    monkeypatch.setattr(engine, "PREFILL_TOKENS", 40)
    decoding = Decoding(max_new_tokens=16, threshold=0.1, stop_ids=STOPS)
    prompts = [prompt for prompt in random_prompts([9, 1, 20, 6]) for _ in range(3)]
    together = policy.generate(prompts, decoding, seeds=range(12), concurrency=concurrency)
    assert len({tuple(completion.tokens) for completion in together}) == 12
    for seed, (prompt, completion) in enumerate(zip(prompts, together, strict=True)):
        (alone,) = policy.generate([prompt], decoding, seeds=[seed])
        assert replace(completion, logprobs=[]) == replace(alone, logprobs=[])
        assert completion.logprobs == pytest.approx(alone.logprobs, abs=1e-4)


def test_default_seeds_follow_the_decodings(policy):
    first, again, other = (policy.generate([[1], [1]], Decoding(max_new_tokens=6, seed=s)) for s in (1, 1, 2))
    assert first == again != other
    assert first[0] != first[1]


def test_a_stop_token_cuts_the_response_and_the_rest_of_its_block_is_kept(policy):
    block = policy.checkpoint.own_block_size
    # Stop tokens in the prompt, even in the block that it shares with the response, end nothing.
    prompts, decoding = [[50, 51, 52, 53, 1, 2]] * 24, Decoding(max_new_tokens=8, stop_ids=[])
    stopped = policy.generate(prompts, replace(decoding, stop_ids=STOPS))
    assert {completion.stop_reason for completion in stopped} == {"stop", "length"}
    for cut, whole in zip(stopped, policy.generate(prompts, decoding), strict=True):
        assert len(whole.tokens) == (10 if block == 4 else 8)
        end = next((i + 1 for i, token in enumerate(whole.tokens) if token in STOPS), len(whole.tokens))
        assert cut.tokens == whole.tokens[:end]
        assert cut.tail_tokens == whole.tokens[end : end + -(6 + end) % block]
        assert (cut.stop_reason == "stop") == (cut.tokens[-1] in STOPS)


@pytest.mark.parametrize("temperature", [0, 1])
def test_the_mask_token_is_never_drawn_however_likely(tmp_path, temperature):
    policy = load_policy(lively_model(tmp_path))
    weight = policy.network.lm_head.weight.data
    weight[:MASK] *= 0.01
    weight[MASK] *= 10
    prompts, decoding = random_prompts(range(1, 9)), Decoding(max_new_tokens=8, temperature=temperature)
    completions = policy.generate(prompts, decoding)
    assert min(min(completion.logprobs) for completion in completions) < -10
    for completion, scored in zip(completions, policy.logprobs(prompts, completions, decoding), strict=True):
        assert MASK not in completion.tokens
        assert scored.tolist() == pytest.approx(completion.logprobs, abs=1e-4)
