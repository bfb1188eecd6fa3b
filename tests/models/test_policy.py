"""The sampler, the training pass and stock transformers agree."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from models.specimens import STOPS, lively_model, random_prompts, slow_logprobs, stock_model

from rlx import Completion, Decoding, RlxError, load_policy
from rlx.models import tiles
from rlx.models.families import architectures
from rlx.sampling.decoding import STRATEGIES, TARGETS


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: lively_model(tmp_path_factory.mktemp(name), name) for name in architectures()}


@pytest.fixture(scope="module")
def policies(folders):
    return {name: load_policy(folder) for name, folder in folders.items()}


decodings = st.builds(
    Decoding,
    max_new_tokens=st.integers(1, 14),
    temperature=st.sampled_from([0, 0.3, 1, 1.7]),
    top_k=st.sampled_from([0, 0, 1, 5]),
    top_p=st.sampled_from([1, 0.7]),
    stop_ids=st.sampled_from([[], STOPS]),
    seed=st.integers(0, 99),
    block_size=st.sampled_from([4, 1, 3, 8]),
    steps_per_block=st.integers(1, 5),
    strategy=st.sampled_from(STRATEGIES),
    threshold=st.sampled_from([0.1, 0.9]),
    entropy_bound=st.sampled_from([0.35, 9.0]),
)


@pytest.mark.parametrize("architecture", ["sdar", "llama", "a2d-qwen3-bd3lm"])
@given(decoding=decodings, lengths=st.lists(st.integers(1, 18), min_size=1, max_size=3))
def test_trainer_equals_sampler(policies, architecture, decoding, lengths):
    prompts = random_prompts(lengths) * 2
    completions = policies[architecture].generate(prompts, decoding, concurrency=3)
    scored = policies[architecture].logprobs(prompts, completions, decoding)
    for completion, logprobs in zip(completions, scored, strict=True):
        assert logprobs.tolist() == pytest.approx(completion.logprobs, abs=1e-4)


@pytest.mark.parametrize("architecture", ["Dream", "llada"])
@settings(max_examples=20)
@given(
    decoding=decodings,
    strategy=st.sampled_from(STRATEGIES[:2]),
    target=st.sampled_from(TARGETS),
    lengths=st.lists(st.integers(1, 18), min_size=1, max_size=2),
)
def test_trainer_equals_an_uncached_sampler(policies, architecture, decoding, strategy, target, lengths):
    prompts, decoding = random_prompts(lengths) * 2, replace(decoding, strategy=strategy, target=target)
    completions = policies[architecture].generate(prompts, decoding, concurrency=3)
    scored = policies[architecture].logprobs(prompts, completions, decoding)
    for completion, logprobs in zip(completions, scored, strict=True):
        assert logprobs.tolist() == pytest.approx(completion.logprobs, abs=1e-4)


@pytest.mark.parametrize("in_pieces", [False, True])
@pytest.mark.parametrize("architecture", architectures())
def test_logprobs_and_gradients_equal_stock_transformers(folders, architecture, in_pieces, monkeypatch):
    policy, stock = load_policy(folders[architecture], device="cpu"), stock_model(folders[architecture])
    if in_pieces:
        monkeypatch.setattr(tiles, "TILE_QUERIES", 9)
        policy.network.lm_head.rows_at_once = 5
    decoding = Decoding(max_new_tokens=20, temperature=0.7, threshold=0.1, stop_ids=STOPS)
    prompts = random_prompts([1, 8, 22]) * 2
    completions = policy.generate(prompts, decoding)
    assert architecture != "sdar" or any(completion.tail_tokens for completion in completions)
    ours = torch.cat(policy.logprobs(prompts, completions, decoding))
    theirs = torch.cat(
        [slow_logprobs(stock, *pair, decoding) for pair in zip(prompts, completions, strict=True)]
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    direction = torch.randn(len(ours), generator=torch.Generator().manual_seed(0))
    (ours @ direction).backward()
    (theirs @ direction).backward()
    torch.testing.assert_close(
        {name: weight.grad for name, weight in policy.network.named_parameters()},
        {name: weight.grad for name, weight in stock.named_parameters()},
        atol=2e-4,
        rtol=1e-4,
    )


def test_a_group_computes_its_prompt_once_and_nothing_is_padded(folders):
    policy, sizes = load_policy(folders["sdar"]), []
    policy.network.model.embed_tokens.register_forward_hook(lambda _, ids, __: sizes.append(ids[0].numel()))
    decoding = Decoding(max_new_tokens=8, strategy="sequential", stop_ids=[])
    prompts = random_prompts([40]) * 3
    completions = policy.generate(prompts, decoding)
    assert sizes == [40, 12, 12, 12, 12, 24, 12, 12, 12]
    policy.logprobs(prompts, completions, decoding)
    assert sizes[-1] == 40 + 3 * (4 + 4 * 8)


@pytest.mark.parametrize("architecture", ["sdar", "llama", "Dream"])
def test_empty_input(policies, architecture):
    policy = policies[architecture]
    assert policy.generate([], Decoding()) == policy.logprobs([], [], Decoding()) == []
    completions = [Completion(tokens=[]), Completion(tokens=[5], step_map=[1]), Completion(tokens=[])]
    scored = policy.logprobs([[1, 2], [3], [4] * 4], completions, Decoding())
    assert [len(logprobs) for logprobs in scored] == [0, 1, 0]


def test_bad_input_is_refused(policies):
    policy = policies["sdar"]
    for message, call in {
        "empty": lambda: policy.generate([[]], Decoding()),
        "vocabulary": lambda: policy.generate([[260]], Decoding()),
        "number of prompts": lambda: policy.generate([[1]], Decoding(), seeds=[1, 2]),
        "temperature": lambda: policy.generate([[1]], Decoding(temperature=-1)),
        "step_map": lambda: policy.logprobs([[1]], [Completion(tokens=[1, 2])], Decoding()),
    }.items():
        with pytest.raises(RlxError, match=message):
            call()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("architecture", ["sdar", "llama", "Dream"])
def test_long_sequences_in_bfloat16_on_a_gpu(folders, architecture):
    policy = load_policy(folders[architecture], dtype="auto")
    decoding, prompts = (
        Decoding(max_new_tokens=64 if architecture == "Dream" else 2000, stop_ids=[]),
        random_prompts([784, 301]),
    )
    completions = policy.generate(prompts, decoding)
    logprobs = torch.cat(policy.logprobs(prompts, completions, decoding))
    sampled = torch.tensor([value for completion in completions for value in completion.logprobs])
    assert logprobs.is_cuda
    assert (logprobs.cpu() - sampled).abs().mean() < 0.05
    logprobs.mean().backward()
    assert all(weight.grad.isfinite().all() for weight in policy.network.parameters())
