"""Dream, LLaDA and MMaDA: parity with their published code, and their checkpoints."""

import json
import shutil

import pytest
import torch
from models.specimens import as_published, edit_config, lively_model, random_prompts, read_weights
from needs import shared
from safetensors.torch import load_file
from training.epochs import graded, settings, train

from rlx import Decoding, RlxError, load_policy
from rlx.models.checkpoint import read_checkpoint
from rlx.sampling.cache import Cache, Window
from rlx.training.trainer import Trainer
from rlx.world import World


@pytest.fixture(scope="module", params=["dream", "llada"])
def golden(request):
    return shared(f"golden/{request.param}")


def decoding_of(case):
    return Decoding(
        max_new_tokens=case["gen_length"],
        temperature=0,
        stop_ids=[],
        block_size=case["block_size"],
        steps_per_block=case["steps"] * case["block_size"] // case["gen_length"],
        strategy=case["strategy"],
        threshold=case["threshold"] or 1,
        use_cache=case["use_cache"],
        horizon=case["further_horizon"],
    )


@torch.no_grad()
def test_logits(golden):
    network, expected = load_policy(golden).network, load_file(golden / "expected.safetensors")
    cache = Cache(network, *expected["input_ids"].shape, block_size=None)
    hidden = cache.run([Window(slot, 0, ids) for slot, ids in enumerate(expected["input_ids"].tolist())])
    logits = network.lm_head.logits(hidden, 1).cpu()
    torch.testing.assert_close(logits, expected["logits"].flatten(0, 1), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("neighbours", "concurrency"), [([], 1), ([1, 50, 7], 8), ([1, 50, 7], 3)])
def test_decoding_alone_and_among_neighbours(golden, neighbours, concurrency):
    policy = load_policy(golden)
    others = [[token % 120 for token in prompt] for prompt in random_prompts(neighbours)]
    for case in json.loads((golden / "generations.json").read_text()):
        prompts = [case["prompt"], *others, case["prompt"]]
        first, *_, last = policy.generate(prompts, decoding_of(case), concurrency=concurrency)
        for completion in (first, last):
            assert (completion.tokens, completion.step_map) == (case["tokens"], case["step_map"]), case[
                "name"
            ]


def test_untrained_weights_and_their_config_leave_as_they_came(golden, tmp_path):
    Trainer(golden, settings(), World(), "float32").save_weights(tmp_path)
    torch.testing.assert_close(read_weights(tmp_path), read_weights(golden), atol=0, rtol=0)
    assert read_checkpoint(tmp_path).config == read_checkpoint(golden).config


def test_trained_llada_shards_keep_their_names(tmp_path):
    source = as_published(lively_model(tmp_path / "source", "llada"))
    trainer, sampler = Trainer(source, settings(), World(), "float32"), load_policy(source)
    train(trainer, graded(source))
    trainer.save_weights(tmp_path)
    trainer.copy_weights_to(sampler)
    assert read_checkpoint(tmp_path).shards == read_checkpoint(source).shards
    before, after = read_weights(source), read_weights(tmp_path)
    assert not any(torch.equal(before[name].float(), after[name]) for name in before)
    saved = load_policy(tmp_path).network.state_dict()
    torch.testing.assert_close(saved, sampler.network.state_dict(), atol=0, rtol=0)


def test_mmadas_vocabulary_is_as_large_as_its_embedding(tmp_path):
    for name in ("config.json", "model.safetensors"):
        shutil.copyfile(shared("golden/llada") / name, tmp_path / name)
    edit_config(tmp_path, model_type="mmada", vocab_size=100, embedding_size=100, n_kv_heads=None)
    assert len(load_policy(tmp_path).network.lm_head.weight) == 128


@pytest.mark.parametrize(
    "changes",
    [
        {"block_type": "sequential"},
        {"activation_type": "swiglu"},
        {"rope": False},
        {"alibi": True},
        {"scale_logits": True},
        {"clip_qkv": 8.0},
        {"d_model": None},
        {"mask_token_id": None},
    ],
)
def test_a_llada_that_would_run_wrongly_is_refused(tmp_path, changes):
    edit_config(lively_model(tmp_path, "llada"), **changes)
    with pytest.raises(RlxError, match=next(iter(changes))):
        read_checkpoint(tmp_path)
