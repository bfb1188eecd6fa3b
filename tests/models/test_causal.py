"""Causal models of other types, against transformers' own forward pass."""

import pytest
import torch
from models.specimens import STOPS, causal_model, edit_config, random_prompts, read_weights
from training.epochs import DECODING, GRPO, graded, settings, train
from transformers import AutoModelForCausalLM

from rlx import Decoding, RlxError, load_policy
from rlx.algorithms.replay import replayed
from rlx.models.adapt import adapt_model
from rlx.models.config import LoraConfig, ModelConfig
from rlx.models.merging import merge
from rlx.models.saving import Snapshot, carry_out
from rlx.models.source import pin_model
from rlx.models.support import PACKED_TYPES
from rlx.training.scorer import Scorer
from rlx.training.trainer import Trainer
from rlx.world import World

EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SLIDES = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 4, "long_factor": [4.0] * 4}
LINEAR = {f"linear_{name}": 2 for name in ("num_key_heads", "num_value_heads")}
LINEAR |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
# name: (model_type, config)
PACKED = {
    "gemma": ("gemma", {"head_dim": 16}),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "gpt_neox": ("gpt_neox", {"hidden_dropout": 0.3}),
    "granite": (
        "granite",
        {"logits_scaling": 3.0, "embedding_multiplier": 2.0, "attention_multiplier": 0.2},
    ),
    "mistral": ("mistral", {"sliding_window": None}),
    "mixtral": ("mixtral", {"num_local_experts": 3, "router_jitter_noise": 0.3}),
    "olmo2": ("olmo2", {}),
    "opt": ("opt", {"ffn_dim": 48, "word_embed_proj_dim": 16}),
    "phi3": ("phi3", {"resid_pdrop": 0.3}),
    "qwen2_moe": ("qwen2_moe", EXPERTS | {"shared_expert_intermediate_size": 16}),
    "qwen3_moe": ("qwen3_moe", EXPERTS),
}
PLAIN = {
    "gemma2": (
        "gemma2",
        SLIDES | {"head_dim": 8, "attn_logit_softcapping": 0.2, "final_logit_softcapping": 2.0},
    ),
    "gemma3_text": ("gemma3_text", SLIDES | {"head_dim": 8}),
    "gemma3": ("gemma3", SLIDES | {"head_dim": 8}),
    "sliding mistral": ("mistral", {"sliding_window": 4}),
    "sliding qwen2": ("qwen2", SLIDES | {"use_sliding_window": True}),
    "long phi3": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 32}),
    "bloom": ("bloom", {}),
    "mamba": ("mamba", {"state_size": 4}),
    "qwen3_next": (
        "qwen3_next",
        EXPERTS
        | LINEAR
        | {"head_dim": 8, "shared_expert_intermediate_size": 16}
        | {"layer_types": ["linear_attention", "full_attention"]},
    ),
}
MODELS = PACKED | PLAIN


def reference(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    model.get_input_embeddings().padding_idx = None
    return model


def slow(model, prompts, completions):
    parts = []
    for prompt, each in zip(prompts, completions, strict=True):
        logits = model(torch.tensor([prompt + each.tokens]), use_cache=False).logits[0, len(prompt) - 1 : -1]
        parts.append((logits / DECODING.temperature).log_softmax(-1)[range(len(logits)), each.tokens])
    return torch.cat(parts)


def test_every_type_on_the_fast_path_is_tested():
    assert set(PACKED) == set(PACKED_TYPES)


@pytest.mark.parametrize("name", MODELS)
def test_sampling_scoring_and_gradients_equal_the_stock_models(tmp_path, name):
    policy, model = load_policy(causal_model(tmp_path, *MODELS[name])), reference(tmp_path)
    assert policy.checkpoint.is_plain == (name in PLAIN)
    prompts = random_prompts([1, 7]) + random_prompts([7], seed=1) * 2
    completions = policy.generate(prompts, DECODING)
    assert completions[2] != completions[3]
    assert all(each.tokens[-1] in STOPS or len(each.tokens) == 10 for each in completions)
    expected = slow(model, prompts, completions)
    sampled = torch.tensor([value for each in completions for value in each.logprobs])
    policy.network.start_training(recompute=True)
    scored = torch.cat(policy.logprobs(prompts, completions, DECODING))
    torch.testing.assert_close((sampled, scored.cpu()), (expected, expected), atol=1e-4, rtol=0)
    (expected.sum() + scored.sum()).backward()
    ours = {policy.network.stock_name(key): p.grad for key, p in policy.network.named_parameters()}
    theirs = {key: p.grad for key, p in model.named_parameters()}
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3, check_device=False)


@pytest.mark.parametrize("rank", [None, 2])
@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "mixtral", "gemma3"])
def test_what_training_saves_is_the_trained_model_under_its_original_names(tmp_path, name, rank):
    base, out = causal_model(tmp_path / "base", *MODELS[name]), tmp_path / "out"
    cfg = settings({"micro_batch_tokens": 30}, **GRPO, lr=0.02, lora=LoraConfig(rank=rank))
    trainer, samples, sampler = (
        Trainer(base, cfg, World(), "float32"),
        graded(base, [[1, 0, 0]]),
        load_policy(base),
    )
    assert train(trainer, samples)["logprob_gap"] < 1e-5
    out.mkdir()
    trainer.save_weights(out, snapshot := Snapshot())
    assert not list(out.iterdir())
    carry_out(snapshot.take_writes(), World())
    trainer.copy_weights_to(sampler)
    prompts = random_prompts([5])
    completions = sampler.generate(prompts, DECODING)
    assert (
        completions
        == load_policy(out).generate(prompts, DECODING)
        != load_policy(base).generate(prompts, DECODING)
    )
    if rank:
        merge(out, out := tmp_path / "merged")
    assert read_weights(out).keys() == read_weights(base).keys()
    assert slow(reference(out), prompts, completions).tolist() == pytest.approx(
        completions[0].logprobs, abs=1e-4
    )


@pytest.mark.parametrize("name", ["opt", "sliding mistral"])
def test_a_scalar_head_learns_and_is_saved(tmp_path, name):
    base = causal_model(tmp_path / "base", *MODELS[name])
    trainer = Trainer(base, settings(), World(), "float32", scalar_head=True)
    pairs = [(each.prompt_ids, each.completion) for each in graded(base, [[1, 0]])]
    examples = replayed(trainer, pairs, DECODING)
    losses = [
        trainer.step(examples, DECODING, lambda _, x: ((x - 1).square().sum(), {}))["loss"] for _ in range(3)
    ]
    assert losses[2] < losses[1] < losses[0]
    trainer.save_weights(tmp_path)
    loaded = Scorer(tmp_path, settings(), World(), "float32", scalar_head=True).score(examples, DECODING)
    torch.testing.assert_close(loaded, trainer.score(examples, DECODING), atol=0, rtol=0)


@pytest.mark.parametrize(("name", "longest"), [("gpt2", 64), ("long phi3", 32)])
def test_a_sequence_beyond_what_runs_exactly_is_refused(tmp_path, name, longest):
    policy, decoding = (
        load_policy(causal_model(tmp_path, *MODELS[name])),
        Decoding(max_new_tokens=2, stop_ids=[]),
    )
    (completion,) = policy.generate(random_prompts([longest - 2]), decoding)
    with pytest.raises(RlxError, match=f"at most {longest} tokens"):
        policy.generate(random_prompts([longest - 1]), decoding)
    with pytest.raises(RlxError, match=f"at most {longest} tokens"):
        policy.logprobs(random_prompts([longest - 1]), [completion], decoding)


def test_a_published_generation_config_changes_only_the_stop_tokens(tmp_path):
    folder, prompts = causal_model(tmp_path, *PLAIN["sliding mistral"]), random_prompts([9])
    expected = load_policy(folder).generate(prompts, DECODING)
    (folder / "generation_config.json").write_text('{"repetition_penalty": 9.0, "eos_token_id": 7}')
    assert load_policy(folder).generate(prompts, DECODING) == expected
    assert 7 in load_policy(folder).checkpoint.own_stop_ids


def test_what_cannot_run_exactly_is_refused(tmp_path):
    with pytest.raises(RlxError, match="see later ones"):
        load_policy(causal_model(tmp_path / "bert", "bert", {}))
    folder = causal_model(tmp_path / "mistral", *PLAIN["sliding mistral"])
    with pytest.raises(RlxError, match=r"sliding-window.*cannot become a diffusion"):
        pin_model(ModelConfig(architecture="llama", path=str(folder), from_autoregressive=True))
    for changes in ({"num_hidden_layers": 3}, {"num_hidden_layers": 1}, {"intermediate_size": 8}):
        edit_config(folder, **{"num_hidden_layers": 2} | changes)
        with pytest.raises(RlxError, match="do not fit"):
            load_policy(folder)


def test_another_type_takes_new_tokens_and_becomes_block_diffusion(tmp_path):
    cfg = ModelConfig(architecture="llama", special_tokens=["<tool>"], from_autoregressive=True)
    adapt_model(causal_model(tmp_path / "base", *PACKED["gpt_neox"]), tmp_path / "out", cfg, seed=0)
    policy, prompts = load_policy(tmp_path / "out"), [[1, 2, 260]]
    (completion,) = policy.generate(prompts, DECODING)
    assert policy.checkpoint.family.name == "block_diffusion"
    assert policy.logprobs(prompts, [completion], DECODING)[0].tolist() == pytest.approx(
        completion.logprobs, abs=1e-4
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["gpt2", "granite", "mixtral", "gemma2", "qwen3_next"])
def test_adapters_in_bfloat16_on_a_gpu(tmp_path, name):
    base = causal_model(tmp_path / "base", *MODELS[name])
    trainer = Trainer(base, settings(**GRPO, lr=0.02, lora=LoraConfig(rank=2)), World(), "auto")
    sampler, prompts = load_policy(base, "auto"), random_prompts([5, 9, 9, 20])
    untrained = sampler.generate(prompts, DECODING)
    assert train(trainer, graded(base))["logprob_gap"] < 0.05
    trainer.copy_weights_to(sampler)
    completions = sampler.generate(prompts, DECODING)
    sampled = torch.tensor([value for each in completions for value in each.logprobs])
    assert completions != untrained
    assert (torch.cat(sampler.logprobs(prompts, completions, DECODING)).cpu() - sampled).abs().mean() < 0.05
