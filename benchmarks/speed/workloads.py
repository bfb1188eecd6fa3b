"""Models with random weights, and the work that they are given."""

import json
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from rlx import Completion, Decoding
from rlx.models.builtin import empty_network
from rlx.models.config import ModelConfig
from rlx.models.families import architectures
from rlx.models.network import Network, choose_device
from rlx.models.policy import Policy
from rlx.models.tiny import make_tiny_model
from rlx.sampling.engine import complete
from rlx.trajectory import Grade, Trajectory

# As in the byte-level tokenizer.
PAD, MASK = 256, 259
GROUP = 8
BLOCK = 4
STATIC = Decoding(strategy="low_confidence_static", block_size=BLOCK, steps_per_block=BLOCK, stop_ids=[])


@dataclass(frozen=True)
class Shape:
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int


@dataclass(frozen=True, kw_only=True)
class Size:
    dtype: str = "float32"
    sampled: Shape
    trained: Shape
    # Prompts of eight samples each.
    sampled_groups: int
    trained_groups: int
    canvas_prompts: int
    # Of the baseline's training pass. rlx gets the same number of tokens.
    rows_at_once: int
    # Of a whole epoch: its prompts, and its longest response.
    epoch_tasks: int
    epoch_tokens: int
    # Of an update with 16 steps: the prompts of each step, and the samples of each prompt.
    step_groups: tuple[int, int] = (1, 2)
    trl_sequences_at_once: int = GROUP
    growth_tokens: int = 24
    prompts: tuple[int, int] = (64, 192)
    responses: tuple[int, int] = (16, 256)

    @property
    def tokens_at_once(self) -> int:
        return self.rows_at_once * (self.prompts[1] + 2 * self.responses[1])


SMALL = Shape(512, 1536, 8, 8, 2, 64, 8192)
SDAR_4B = Shape(2560, 9728, 36, 32, 8, 128, 151936)
TINY = Shape(32, 64, 2, 2, 1, 16, 300)
SIZES = {
    "cpu": Size(
        sampled=SMALL,
        trained=Shape(384, 1152, 6, 6, 2, 64, 32000),
        sampled_groups=2,
        trained_groups=2,
        canvas_prompts=4,
        rows_at_once=4,
        epoch_tasks=2,
        epoch_tokens=96,
    ),
    "gpu": Size(
        dtype="bfloat16",
        sampled=SDAR_4B,
        # With Adam's state, the whole of it does not fit on one 80 GB card.
        trained=replace(SDAR_4B, num_hidden_layers=18),
        sampled_groups=16,
        trained_groups=4,
        canvas_prompts=8,
        rows_at_once=16,
        epoch_tasks=16,
        epoch_tokens=256,
        step_groups=(4, GROUP),
        trl_sequences_at_once=64,
        growth_tokens=100,
    ),
    # Shows only that the benchmarks run, and that their sides agree.
    "tiny": Size(
        sampled=TINY,
        trained=TINY,
        sampled_groups=2,
        trained_groups=2,
        canvas_prompts=2,
        rows_at_once=16,
        epoch_tasks=2,
        epoch_tokens=8,
        growth_tokens=4,
        prompts=(4, 12),
        responses=(4, 16),
    ),
}


def random_model(root: Path, architecture: str, shape: Shape, dtype: str) -> Path:
    folder = root / "-".join(map(str, [architecture, dtype, *vars(shape).values()]))
    if folder.exists():
        return folder
    config = {
        **vars(shape),
        "architectures": [architectures()[architecture].class_name],
        "model_type": architecture,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "tie_word_embeddings": False,
        "eos_token_id": PAD,
        "pad_token_id": PAD,
        "mask_token_id": MASK,
    }
    if architecture == "llada":
        # It has no head size of its own.
        config["num_attention_heads"] = shape.hidden_size // shape.head_dim
        config["num_key_value_heads"] = max(1, config["num_attention_heads"] // 4)
    torch.manual_seed(0)
    weights = {}
    for name, parameter in empty_network(config).named_parameters():
        weight = torch.ones(parameter.shape, dtype=getattr(torch, dtype), device=choose_device())
        weights[name] = (weight if "norm" in name else weight.normal_(std=0.02)).cpu()
    config, weights = architectures()[architecture].as_published(config, weights)
    # For its tokenizer.
    make_tiny_model(ModelConfig(architecture=architecture), folder, seed=0)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors")
    return folder


def stock_model(network: Network) -> Any:
    """transformers' own model and attention, on the very same parameters."""
    config = type(network.model.config).from_dict(network.model.config.to_dict())
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")
    for name, parameter in network.named_parameters():
        module, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(module), attribute, parameter)
    model.model.rotary_emb = network.model.rotary_emb
    return model.eval()


def spread(limits: tuple[int, int], count: int, multiple: int = 1) -> list[int]:
    """Evenly from the least to the greatest, in a fixed random order."""
    lengths = [round(length / multiple) * multiple for length in np.linspace(*limits, count)]
    return random.Random(0).sample(lengths, count)


def random_prompts(lengths: Sequence[int], copies: int = 1) -> list[list[int]]:
    source = random.Random(0)
    prompts = [source.choices(range(PAD), k=length) for length in lengths]
    return [prompt for prompt in prompts for _ in range(copies)]


def generate(
    policy: Policy,
    prompts: Sequence[list[int]],
    lengths: Sequence[int],
    decoding: Decoding,
    concurrency: int = 256,
) -> list[Completion]:
    """`Policy.generate`, as if each response drew its stop token at its length. Random weights never do."""
    start, decoding = policy.checkpoint.start, replace(decoding, max_new_tokens=max(lengths))
    sequences: list[Any] = [start(prompt, decoding, seed) for seed, prompt in enumerate(prompts)]
    for sequence, prompt, length in zip(sequences, prompts, lengths, strict=True):
        end = len(prompt) + length
        sequence._ends_here = lambda sequence=sequence, end=end: len(sequence.tokens) >= end
    complete(policy.network, sequences, decoding, concurrency)
    return [sequence.completion() for sequence in sequences]


def graded(prompts: Sequence[list[int]], lengths: Sequence[int], group: int = GROUP) -> list[Trajectory]:
    """Groups of whole blocks, decoded a token at a time in a random order. Half of each group is right."""
    source, trajectories = random.Random(0), []
    for index, (prompt, length) in enumerate(zip(prompts, lengths, strict=True)):
        steps = [
            first + step for first in range(0, length, BLOCK) for step in source.sample(range(BLOCK), BLOCK)
        ]
        tokens = source.choices(range(PAD), k=length)
        trajectories.append(
            Trajectory(
                task=index // group,
                task_id=str(index // group),
                sample=index % group,
                prompt_ids=prompt,
                completion=Completion(tokens=tokens, logprobs=[0.0] * length, step_map=steps),
                grade=Grade(reward=index % 2, correct=bool(index % 2), verdict="wrong"),
            )
        )
    return trajectories
