"""Against a real vLLM, which is started once. The tests share it, and the last one kills it."""

import os
import shutil
import signal
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest
import torch
from models.specimens import lively_model, random_prompts, slow_logprobs, stock_model
from needs import need
from safetensors.torch import load_file, save_file

from rlx import Decoding, RlxError, load_policy
from rlx.models.config import LoraConfig, ModelConfig
from rlx.models.lora import add_adapter, choose_adapter
from rlx.models.tokenizer import load_tokenizer
from rlx.serving.config import EngineConfig
from rlx.serving.sampler import check_engine, open_sampler

pytestmark = pytest.mark.xdist_group("vllm")

PROMPTS = random_prompts([1, 7, 150, 12])
DECODING = Decoding(max_new_tokens=12, stop_ids=[])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    # The CPU's attention kernel takes no head smaller than 32.
    return lively_model(tmp_path_factory.mktemp("model"), "llama", tied=True, hidden_size=128)


@pytest.fixture(scope="module")
def sampler(model):
    python = Path(os.environ.get("RLX_TEST_VLLM", Path.home() / ".cache/rlx/vllm/bin/python"))
    need(python.exists(), "needs vLLM: run .ci/install-vllm")
    engine = EngineConfig(name="vllm", python=str(python), options={"enforce_eager": True})
    check_engine(engine, ModelConfig(architecture="qwen2").family)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONPATH", raising=False)
        patch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
        patch.setenv("TORCHDYNAMO_DISABLE", "1")
        # As in a rank of a larger job.
        patch.setenv("RANK", "3")
        patch.setenv("WORLD_SIZE", "4")
        opened = open_sampler(model, engine, "float32", max_tokens=2000)
    yield opened
    opened.close()


def gap(folder, completions, decoding):
    """The largest difference from a stock transformers model's log-probabilities."""
    stock = stock_model(folder)
    return max(
        (slow_logprobs(stock, prompt, completion, decoding) - torch.tensor(completion.logprobs)).abs().max()
        for prompt, completion in zip(PROMPTS, completions, strict=True)
    ).item()


@pytest.mark.parametrize(
    "changes", [{}, {"temperature": 0}, {"temperature": 0.6, "top_k": 5}, {"temperature": 1.7, "top_p": 0.5}]
)
def test_log_probabilities_come_after_temperature_and_before_filters(sampler, model, changes):
    decoding = replace(DECODING, **changes)
    completions = sampler.generate(PROMPTS, decoding)
    assert [len(completion.tokens) for completion in completions] == [12] * 4
    assert gap(model, completions, decoding) < 1e-3


def test_tokens_are_drawn_from_the_tempered_and_filtered_distribution(sampler, model):
    decoding = Decoding(max_new_tokens=1, temperature=0.5, top_k=3)
    drawn = torch.tensor([item.tokens[0] for item in sampler.generate([PROMPTS[1]] * 500, decoding)])
    logits, likeliest = stock_model(model)(torch.tensor([PROMPTS[1]])).logits[0, -1].detach().topk(3)
    assert set(drawn.tolist()) <= set(likeliest.tolist())
    shares = [(drawn == token).float().mean().item() for token in likeliest]
    assert shares == pytest.approx((logits / 0.5).softmax(0).tolist(), abs=0.06)
    assert shares != pytest.approx(logits.softmax(0).tolist(), abs=0.06)


def test_greedy_completions_are_those_of_the_native_sampler(sampler, model):
    greedy = replace(DECODING, temperature=0)
    decoding = replace(greedy, stop_ids=sampler.generate(PROMPTS, greedy)[1].tokens[-1:])
    ours, theirs = load_policy(model).generate(PROMPTS, decoding), sampler.generate(PROMPTS, decoding)
    assert {completion.stop_reason for completion in ours} == {"stop", "length"}
    assert [replace(item, logprobs=[]) for item in theirs] == [replace(item, logprobs=[]) for item in ours]


def test_a_completion_depends_on_its_seed_and_not_on_its_neighbours(sampler):
    seeds = [5, 2**63 - 1, -1, 5]
    together = sampler.generate([PROMPTS[1]] * 4, DECODING, seeds=seeds, concurrency=3)
    alone = [sampler.generate([PROMPTS[1]], DECODING, seeds=[seed])[0] for seed in seeds]
    assert [item.tokens for item in together] == [item.tokens for item in alone]
    assert together[0].tokens == together[3].tokens != together[1].tokens
    assert sampler.generate([], DECODING) == []


def test_each_prompt_may_have_its_own_budget(sampler):
    completions = sampler.generate(PROMPTS, DECODING, budgets=[3, 1, 20, 12])
    assert [len(completion.tokens) for completion in completions] == [3, 1, 20, 12]


def test_an_interrupted_call_returns_what_it_has_and_leaves_nothing_behind(sampler, model):
    polls = count()
    long = replace(DECODING, max_new_tokens=1800)
    parts = sampler.generate(PROMPTS, long, concurrency=2, interrupted=lambda: next(polls) >= 3)
    assert all(len(part.tokens) < 1800 for part in parts)
    assert parts[3].tokens == []
    assert gap(model, sampler.generate(PROMPTS, DECODING), DECODING) < 1e-3


def test_a_stream_takes_turns_as_they_come_and_stops_at_texts(sampler, model):
    tokenizer, greedy = load_tokenizer(model), replace(DECODING, temperature=0, max_new_tokens=30)
    policy = load_policy(model)
    texts = (tokenizer.decode([token]) for token in policy.generate(PROMPTS, greedy)[1].tokens[9:])
    decoding = replace(greedy, stop=[next(filter(str.isascii, texts))])
    stream = sampler.stream(decoding, tokenizer, concurrency=3, longest=2000)
    prompts, turns = dict(enumerate(PROMPTS)), []
    for key, prompt in prompts.items():
        stream.add(key, prompt, seed=0, budget=30)
    while len(turns) < 12:
        for key, completion in stream.step().items():
            turns.append((prompts[key], completion))
            prompts[key] = [*prompts[key], *completion.tokens, 40, 41]
            stream.add(key, prompts[key], seed=0, budget=30)
    ours = policy.generate([prompt for prompt, _ in turns], decoding)
    assert "stop_text" in {each.stop_reason for each in ours}
    for own, (_, completion) in zip(ours, turns, strict=True):
        assert replace(completion, logprobs=[]) == replace(own, logprobs=[])
        assert completion.logprobs == pytest.approx(own.logprobs, abs=1e-4)


def test_bad_requests_are_refused_and_the_engine_lives_on(sampler, tmp_path):
    with pytest.raises(RlxError, match="vocabulary has 260"):
        sampler.generate([[260]], DECODING)
    with pytest.raises(RlxError, match="exceed the 2000"):
        sampler.generate([[1] * 1990], DECODING)
    with pytest.raises(RlxError, match="other tensors"):
        sampler.load(lively_model(tmp_path, "llama", tied=True, layers=1, hidden_size=128))
    assert len(sampler.generate([[1]], DECODING)) == 1


@pytest.mark.parametrize("rests", [False, True])
def test_after_an_update_its_log_probabilities_are_the_trainers_new_ones(sampler, model, tmp_path, rests):
    before = sampler.generate(PROMPTS, DECODING)
    updated = shutil.copytree(model, tmp_path / "updated")
    generator = torch.Generator().manual_seed(int(rests))
    weights = load_file(model / "model.safetensors")
    weights = {name: w + 0.05 * torch.randn(w.shape, generator=generator) for name, w in weights.items()}
    save_file(weights, updated / "model.safetensors")
    trainer = load_policy(updated)
    if rests:
        sampler.rest()
        sampler.rest()
    sampler.load(updated)
    if rests:
        sampler.rest()
    assert gap(updated, before, DECODING) > 0.5
    shutil.rmtree(updated)

    after = sampler.generate(PROMPTS, DECODING)
    for completion, scored in zip(after, trainer.logprobs(PROMPTS, after, DECODING), strict=True):
        assert completion.logprobs == pytest.approx(scored.tolist(), abs=1e-3)
    sampler.load(model)


def test_it_takes_lora_adapters(sampler, model, tmp_path):
    policy = load_policy(model)
    adapter = choose_adapter(policy.network, policy.checkpoint, LoraConfig(rank=2))
    add_adapter(policy.network, policy.checkpoint, adapter)
    generator = torch.Generator().manual_seed(0)
    for parameter in policy.parameters():
        parameter.data = 0.1 * torch.randn(parameter.shape, generator=generator)
    policy.save(tmp_path)
    assert not (tmp_path / "model.safetensors").exists()
    sampler.load(tmp_path)
    after = sampler.generate(PROMPTS, DECODING)
    assert gap(model, after, DECODING) > 0.5
    for completion, scored in zip(after, policy.logprobs(PROMPTS, after, DECODING), strict=True):
        assert completion.logprobs == pytest.approx(scored.tolist(), abs=1e-3)
    sampler.load(model)


def test_its_death_in_the_middle_of_a_call_is_an_error(sampler):
    pid = sampler._child.process.pid
    with pytest.raises(RlxError, match="vLLM was killed by SIGKILL"):
        sampler.generate(
            PROMPTS, replace(DECODING, max_new_tokens=1800), interrupted=lambda: os.kill(pid, signal.SIGKILL)
        )
    with pytest.raises(RlxError, match="vLLM is not running"):
        sampler.generate(PROMPTS, DECODING)
