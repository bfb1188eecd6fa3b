"""Small checkpoints, and slow but obvious log-probabilities from stock transformers models."""

import json
import math
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from rlx import load_policy
from rlx.models.checkpoint import read_checkpoint
from rlx.models.config import ModelConfig, TinyConfig
from rlx.models.families import architecture_of
from rlx.models.tiny import make_tiny_model

PAD, MASK = 256, 259
FULL_ATTENTION = ("Dream", "llada", "mmada", "a2d-qwen2", "a2d-qwen3")
BLOCKS = ("sdar", "sdar_moe", "llada2_moe")
# About one random token in twelve is among these, so responses end at uneven lengths.
STOPS = list(range(20))


def lively_model(folder, architecture="sdar", tied=False, layers=2, hidden_size=32):
    """A tiny model with weights large enough that a wrong mask or position changes its output a lot."""
    sizes = TinyConfig(hidden_size=hidden_size, layers=layers, mlp_size=50, heads=4, kv_heads=2)
    make_tiny_model(ModelConfig(architecture=architecture, tiny=sizes), folder, seed=0)
    weights = load_file(folder / "model.safetensors")
    weights = {name: w.clone() if "norm" in name or "ln_f" in name else 10 * w for name, w in weights.items()}
    if tied:
        del weights["lm_head.weight"]
        edit_config(folder, tie_word_embeddings=True)
    save_file(weights, folder / "model.safetensors")
    return folder


def later_version(folder, copy):
    """A copy of a lively model whose weights have moved a little."""
    generator = torch.Generator().manual_seed(0)
    moved = {
        name: w + 0.03 * torch.randn(w.shape, generator=generator) for name, w in read_weights(folder).items()
    }
    save_file(moved, shutil.copytree(folder, copy) / "model.safetensors")
    return copy


def causal_model(folder, model_type, fields):
    """A tiny model that transformers built and saved, with lively weights and our byte tokenizer."""
    sizes = {"vocab_size": 260, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"max_position_embeddings": 64, "bos_token_id": PAD, "eos_token_id": PAD, "pad_token_id": PAD}
    known = AutoConfig.for_model("gemma3_text" if model_type == "gemma3" else model_type)
    optional = {"num_key_value_heads": 2, "intermediate_size": 48}
    fields = sizes | {key: value for key, value in optional.items() if hasattr(known, key)} | fields
    if model_type == "gemma3":
        eyes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        fields = {"text_config": fields, "vision_config": eyes | {"image_size": 16}, "mm_tokens_per_image": 1}
    lively_model(folder, "llama", layers=1)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **fields))
        for parameter in model.parameters():
            parameter += 0.15 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def as_published(folder):
    """Rewrite a checkpoint as three bfloat16 shards with an index, beside code that must never run."""
    weights = {name: w.bfloat16() for name, w in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    where = {name: f"model-0000{1 + place % 3}-of-00003.safetensors" for place, name in enumerate(weights)}
    for file in set(where.values()):
        save_file({name: w for name, w in weights.items() if where[name] == file}, folder / file)
    index = {"metadata": {"total_size": sum(w.nbytes for w in weights.values())}, "weight_map": where}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "modeling_own.py").write_text("raise SystemExit('remote code ran')\n")
    edit_config(folder, torch_dtype="bfloat16", auto_map={"AutoConfig": "modeling_own.Config"})
    return folder


def read_weights(folder):
    return {
        name: w.clone() for file in folder.glob("*model*.safetensors") for name, w in load_file(file).items()
    }


def read_files(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def stock_model(folder):
    fields = json.loads((folder / "config.json").read_text())
    weights, own_type = read_weights(folder), fields["model_type"]
    if own_type in ("llada", "mmada", "sdar_moe", "llada2_moe"):
        # The golden vectors check this translation.
        fields = dict(read_checkpoint(folder).backbone_config)
        weights = load_policy(folder, device="cpu").network.state_dict()
    del fields["model_type"]
    # With a padding id, transformers gives that token's embedding no gradient.
    fields.pop("pad_token_id", None)
    kind = architecture_of(own_type).backbone
    config = AutoConfig.for_model(kind, **fields | {"torch_dtype": "float32"})
    model = AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    model.load_state_dict(weights, strict=not config.tie_word_embeddings)
    model.own_type = "bd3lm" if fields.get("a2d_variant") == "bd3lm" else own_type
    return model


def block_logits(model, tokens, block_size):
    blocks = torch.arange(len(tokens)) // block_size
    mask = torch.where(blocks[None, :] <= blocks[:, None], 0.0, -torch.inf)
    return model(torch.tensor([tokens]), attention_mask=mask[None, None]).logits[0]


def left_padded_logits(model, prompt, response, block_size):
    """As BD3LM's authors run it: pads, which are hidden and take no positions, fill the first block."""
    pads = -len(prompt) % block_size
    tokens = torch.tensor([[PAD] * pads + prompt + response])
    places = torch.arange(tokens.shape[1])
    seen = (places // block_size <= places[:, None] // block_size) & (places >= pads)
    mask, positions = torch.where(seen, 0.0, -torch.inf)[None, None], (places - pads).clamp(min=0)[None]
    return model(tokens, attention_mask=mask, position_ids=positions).logits[0, pads + len(prompt) :]


def canvas_logits(model, prompt, response, decoding):
    """Under full attention, for each position of a response that masks fill out to whole blocks."""
    length = math.ceil(decoding.max_new_tokens / decoding.block_size) * decoding.block_size
    tokens = prompt + response + [MASK] * (length - len(response))
    logits = block_logits(model, tokens, len(tokens))
    return logits[len(prompt) - 1 : -1] if model.own_type == "Dream" else logits[len(prompt) :]


def slow_logprobs(model, prompt, completion, decoding):
    """For a diffusion model: one whole forward pass for each step, on exactly what that step saw."""
    temperature = decoding.temperature or 1
    if model.own_type not in (*BLOCKS, "bd3lm", *FULL_ATTENTION):
        logits = model(torch.tensor([prompt + completion.tokens])).logits[0, len(prompt) - 1 : -1]
        return (logits / temperature).log_softmax(-1)[range(len(logits)), completion.tokens]
    response = completion.tokens + completion.tail_tokens
    steps = completion.step_map + completion.tail_step_map
    by_step = {}
    for step in set(completion.step_map):
        seen = [token if when < step else MASK for token, when in zip(response, steps, strict=True)]
        if model.own_type == "bd3lm":
            logits = left_padded_logits(model, prompt, seen, decoding.block_size)
        elif model.own_type in BLOCKS:
            logits = block_logits(model, prompt + seen, decoding.block_size)[len(prompt) :]
        else:
            logits = canvas_logits(model, prompt, seen, decoding)
        by_step[step] = (logits / temperature).log_softmax(-1)
    return torch.stack([by_step[steps[i]][i, token] for i, token in enumerate(completion.tokens)])


def random_prompts(lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(256, (length,), generator=generator).tolist() for length in lengths]
