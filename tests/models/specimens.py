"""Small checkpoints, and slow but obvious log-probabilities from stock transformers models."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from rlx.models.config import ModelConfig, TinyConfig
from rlx.models.tiny import make_tiny_model

MASK = 259
# About one random token in twelve is among these, so responses end at uneven lengths.
STOPS = list(range(20))


def lively_model(folder, architecture="sdar", tied=False, layers=2):
    """A tiny model with weights large enough that a wrong mask or position changes its output a lot."""
    sizes = TinyConfig(hidden_size=32, layers=layers, mlp_size=50, heads=4, kv_heads=2)
    make_tiny_model(ModelConfig(architecture=architecture, tiny=sizes), folder, seed=0)
    weights = load_file(folder / "model.safetensors")
    weights = {name: w.clone() if "norm" in name else 10 * w for name, w in weights.items()}
    if tied:
        del weights["lm_head.weight"]
        edit_config(folder, tie_word_embeddings=True)
    save_file(weights, folder / "model.safetensors")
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
        name: w.clone() for file in folder.glob("model*.safetensors") for name, w in load_file(file).items()
    }


def read_files(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def stock_model(folder):
    fields = json.loads((folder / "config.json").read_text())
    kind = fields.pop("model_type").replace("sdar", "qwen3")
    config = AutoConfig.for_model(kind, **fields | {"torch_dtype": "float32"})
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.load_state_dict(read_weights(folder), strict=not config.tie_word_embeddings)
    return model


def block_logits(model, tokens, block_size):
    blocks = torch.arange(len(tokens)) // block_size
    mask = torch.where(blocks[None, :] <= blocks[:, None], 0.0, -torch.inf)
    return model(torch.tensor([tokens]), attention_mask=mask[None, None]).logits[0]


def slow_logprobs(model, prompt, completion, decoding):
    """For a diffusion model: one whole forward pass for each step, on exactly what that step saw."""
    temperature = decoding.temperature or 1
    if getattr(model.config, "mask_token_id", None) is None:
        logits = model(torch.tensor([prompt + completion.tokens])).logits[0, len(prompt) - 1 : -1]
        return (logits / temperature).log_softmax(-1)[range(len(logits)), completion.tokens]
    response = completion.tokens + completion.tail_tokens
    steps = completion.step_map + completion.tail_step_map
    by_step = {}
    for step in set(completion.step_map):
        seen = [token if when < step else MASK for token, when in zip(response, steps, strict=True)]
        by_step[step] = (block_logits(model, prompt + seen, decoding.block_size) / temperature).log_softmax(
            -1
        )
    return torch.stack(
        [by_step[steps[i]][len(prompt) + i, token] for i, token in enumerate(completion.tokens)]
    )


def random_prompts(lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(256, (length,), generator=generator).tolist() for length in lengths]
