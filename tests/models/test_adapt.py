import json
from dataclasses import replace

import pytest
import torch
from models.specimens import (
    MASK,
    STOPS,
    as_published,
    block_logits,
    lively_model,
    random_prompts,
    read_files,
    read_weights,
    stock_model,
)

from rlx import Decoding, RlxError, load_policy
from rlx.models.adapt import adapt_model, adapted_tokenizer
from rlx.models.config import ModelConfig
from rlx.models.source import pin_model
from rlx.models.tokenizer import load_tokenizer

BLOCKS = ModelConfig(architecture="llama", from_autoregressive=True)


@pytest.mark.parametrize(("architecture", "tied"), [("qwen2", False), ("llama", True), ("llada", False)])
def test_special_tokens_get_rows_near_the_mean_and_change_nothing_else(tmp_path, architecture, tied):
    source, out = as_published(lively_model(tmp_path / "source", architecture, tied, 1)), tmp_path / "out"
    cfg = ModelConfig(architecture=architecture, special_tokens=["<tool>", "<|endoftext|>", "</tool>"])
    adapt_model(source, out, cfg, seed=1)
    text = "a<tool>b</tool><|endoftext|>"
    ids = load_tokenizer(out).encode(text)
    assert ids == adapted_tokenizer(source, cfg).encode(text) and len(ids) == 5

    before, after = read_weights(source), read_weights(out)
    assert all(torch.equal(after[name][: len(weight)], weight) for name, weight in before.items())
    grown = [name for name in before if len(after[name]) == len(before[name]) + 2]
    assert len(grown) == 2 - tied
    for name in grown:
        old, new = before[name].float(), after[name][[ids[1], ids[3]]].float()
        assert (new[0] - new[1]).norm() > 0 and (new - old.mean(0)).std() < 0.2 * old.std()
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(weight.nbytes for weight in after.values())
    assert load_policy(out).generate([ids], Decoding(max_new_tokens=4, stop_ids=[]))[0].tokens

    adapt_model(out, tmp_path / "again", cfg, seed=2)
    assert read_files(tmp_path / "again") == read_files(out)


def test_spare_rows_are_used_before_the_embeddings_grow(tmp_path):
    source = lively_model(tmp_path / "source", "qwen3", layers=1)
    adapt_model(source, tmp_path / "wide", ModelConfig(special_tokens=["<a>", "<b>"]), seed=0)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (tmp_path / "wide" / name).write_bytes((source / name).read_bytes())
    adapt_model(tmp_path / "wide", tmp_path / "out", ModelConfig(special_tokens=["<c>"]), seed=1)
    before, after = (read_weights(tmp_path / name)["lm_head.weight"] for name in ("wide", "out"))
    assert (before != after).any(1).nonzero().tolist() == [[260]]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root = tmp_path_factory.mktemp("converted")
    adapt_model(lively_model(root / "source", "llama"), root / "out", BLOCKS, seed=0, block_size=4)
    return root / "out"


@pytest.mark.parametrize("block_size", [3, 4])
def test_a_converted_model_reads_each_token_from_the_output_before_it(converted, block_size):
    decoding = Decoding(max_new_tokens=10, block_size=block_size, threshold=0.08, stop_ids=STOPS)
    policy, model, prompts = load_policy(converted), stock_model(converted), random_prompts([1, 4, 6, 12, 12])
    assert policy.checkpoint.family.name == "block_diffusion"
    completions = policy.generate(prompts, decoding, concurrency=3)
    assert any(each.step_map != sorted(each.step_map) for each in completions)
    expected = []
    for prompt, each in zip(prompts, completions, strict=True):
        response, steps = each.tokens + each.tail_tokens, each.step_map + each.tail_step_map
        for index, token in enumerate(each.tokens):
            seen = [old if when < steps[index] else MASK for old, when in zip(response, steps, strict=True)]
            logits = block_logits(model, prompt + seen, block_size)[len(prompt) + index - 1]
            expected.append(logits.log_softmax(-1)[token])
    expected, scored = torch.stack(expected), torch.cat(policy.logprobs(prompts, completions, decoding))
    sampled = torch.tensor([value for each in completions for value in each.logprobs])
    torch.testing.assert_close((sampled, scored.cpu()), (expected, expected), atol=1e-4, rtol=0)
    (expected.sum() + scored.sum()).backward()
    for name, parameter in policy.network.named_parameters():
        torch.testing.assert_close(parameter.grad.cpu(), model.get_parameter(name).grad, atol=1e-3, rtol=1e-3)


def test_with_blocks_of_one_a_converted_model_is_the_original(converted):
    decoding = Decoding(max_new_tokens=8, temperature=0, block_size=1, steps_per_block=1)
    ours, original = (
        load_policy(folder).generate(random_prompts([5]), decoding)[0]
        for folder in (converted, converted.with_name("source"))
    )
    assert ours.tokens == original.tokens and ours.logprobs == pytest.approx(original.logprobs, abs=1e-4)


def test_only_an_autoregressive_or_converted_model_is_converted(converted, tmp_path):
    for folder in (converted, converted.with_name("source")):
        assert pin_model(replace(BLOCKS, path=str(folder))).model_type == "llama"
    with pytest.raises(RlxError, match="diffusion model already"):
        pin_model(replace(BLOCKS, path=str(lively_model(tmp_path, layers=1))))
    with pytest.raises(RlxError, match="block_diffusion family"):
        pin_model(ModelConfig(architecture="llama", path=str(converted)))
    with pytest.raises(RlxError, match="false for a diffusion model"):
        replace(BLOCKS, architecture="sdar").check()
