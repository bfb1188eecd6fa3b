"""The GPU's kernels against rlx's own dense masks, with tokens per second, FLOP utilisation and memory."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import Tensor

from rlx import load_policy
from rlx.kernels import SETTING
from rlx.models.fused import COMPILE
from rlx.models.policy import Policy
from rlx.models.recompute import RECOMPUTE
from rlx.sampling.cache import SHARE_PROMPTS, Cache

from .measure import Bench, Cost, alternate, median, require_close, speed_up
from .update import gradient_of, make_trainer, relative_error, update
from .workloads import BLOCK, GROUP, STATIC, Shape, generate, graded, random_model, random_prompts, spread

T = TypeVar("T")

# Dense bfloat16, by the data sheet of the H100 and H200 (SXM).
PEAK_FLOPS = 989e12


def under(variables: dict[str, str], work: Callable[[], T]) -> T:
    with mock.patch.dict(os.environ, variables):
        return work()


dense = partial(under, {SETTING: "dense"})


def sampling(bench: Bench) -> Iterator[str]:
    size = bench.size
    folder = random_model(bench.folder, "sdar", size.sampled, size.dtype)
    policy = load_policy(folder, size.dtype)
    prompt, length = size.prompts[1], size.responses[1]
    decoding = replace(STATIC, max_new_tokens=length)

    exact = load_policy(folder, "float32")
    prompts = random_prompts([prompt, prompt - 3], GROUP)

    @torch.no_grad()
    def errors() -> Tensor:
        short = replace(decoding, max_new_tokens=length // 4)
        completions = policy.generate(prompts, short)
        true, scored = (
            torch.cat(each.logprobs(prompts, completions, short)).cpu() for each in (exact, policy)
        )
        sampled = torch.tensor([value for completion in completions for value in completion.logprobs])
        return (torch.stack([sampled, scored]) - true).abs().mean(1)

    fast, slow = errors(), dense(errors)
    require_close("error against float32", float((fast / slow.clamp(min=1e-5)).max()), 1.5)
    yield f"nats off float32: sampler {fast[0]:.4f}, trainer {fast[1]:.4f}"
    yield f"with dense masks: sampler {slow[0]:.4f}, trainer {slow[1]:.4f}"
    exact = None

    def work(groups: int) -> None:
        policy.generate(random_prompts([prompt] * groups, GROUP), decoding)

    def rates(groups: int, costs: Sequence[Cost]) -> str:
        tokens = groups * GROUP * length
        # A token is run at each of its block's steps, and once more to store it. Only masks reach the head.
        flops = _flops(size.sampled, groups * prompt + (BLOCK + 1) * tokens, (BLOCK + 1) / 2 * tokens)
        return f"{groups * GROUP} sequences: {_rates(median(costs), tokens, flops)}"

    groups = size.sampled_groups
    usual = partial(work, groups)
    theirs, ours, doubled = alternate(bench.rounds, partial(dense, usual), usual, partial(work, 2 * groups))
    yield speed_up(theirs, ours)
    yield rates(groups, ours)
    yield rates(2 * groups, doubled)

    (shared,) = alternate(bench.rounds, partial(under, {SHARE_PROMPTS: "1"}, usual))
    yield f"{SHARE_PROMPTS}=1: {speed_up(ours, shared)}; {rates(groups, shared)}"
    yield f"{SHARE_PROMPTS}=1, {long_prompts(bench, policy)}"

    policy = under({COMPILE: "1"}, partial(load_policy, folder, size.dtype))
    work(1)
    (compiled,) = alternate(bench.rounds, usual)
    yield f"{COMPILE}=1: {speed_up(ours, compiled)}; {rates(groups, compiled)}"


def shared_prompts(bench: Bench) -> Iterator[str]:
    size = bench.size
    yield long_prompts(
        bench, load_policy(random_model(bench.folder, "sdar", size.sampled, size.dtype), size.dtype)
    )


def long_prompts(bench: Bench, policy: Policy) -> str:
    """Each prompt stored once, against a copy for each sample."""
    size = bench.size
    lengths = spread((3 * size.responses[1], 4 * size.responses[1]), size.sampled_groups)
    prompts = random_prompts(lengths, GROUP)
    responses = spread(size.responses, len(prompts))
    make, rows = Cache.__init__, {}

    def work(choice: str) -> None:
        def record(cache: Cache, *arguments: Any) -> None:
            make(cache, *arguments)
            rows[choice] = cache.size.rows

        with mock.patch.object(Cache, "__init__", record):
            under({SHARE_PROMPTS: choice}, partial(generate, policy, prompts, responses, STATIC))

    copied, shared = alternate(bench.rounds, partial(work, "0"), partial(work, "1"))
    return (
        f"prompts of up to {max(lengths)} tokens: {rows['1'] / rows['0']:.2f} of the cache, working memory "
        f"{median(shared).working_gb:.3f} GB against {median(copied).working_gb:.3f}; "
        f"{speed_up(copied, shared)}"
    )


def training(bench: Bench) -> Iterator[str]:
    size, trainer = bench.size, make_trainer(bench)
    prompt, length = size.prompts[1], 4 * size.responses[1]
    trajectories = graded(random_prompts([prompt], GROUP), [length] * GROUP)

    def work() -> None:
        update(trainer, trajectories)

    found, again, expected = gradient_of(work), gradient_of(work), dense(partial(gradient_of, work))
    error = relative_error(found, expected)
    require_close("gradient", error, 0.1)
    yield f"gradient within {error:.3f} of the dense one; repeats bit for bit: {torch.equal(found, again)}"
    theirs, ours = alternate(bench.rounds, partial(dense, work), work)
    tokens = GROUP * length
    flops = 3 * _flops(size.trained, prompt + (BLOCK + 1) * tokens, tokens)
    yield f"{speed_up(theirs, ours)}; {_rates(median(ours), tokens, flops)}"

    for variables in ({RECOMPUTE: "as_needed"}, {RECOMPUTE: "as_needed", COMPILE: "1"}):
        trainer.close()
        trainer = under(variables, partial(make_trainer, bench))
        require_close("gradient", relative_error(gradient_of(work), expected), 0.1)
        (costs,) = alternate(bench.rounds, work)
        options = " ".join(map("=".join, variables.items()))
        yield f"{options}: {speed_up(ours, costs)}; {_rates(median(costs), tokens, flops)}"


def _flops(shape: Shape, tokens: float, logits: float) -> float:
    """Of the weights' products in a forward pass. Attention and recomputation do not count."""
    heads = shape.num_attention_heads + shape.num_key_value_heads
    layer = shape.hidden_size * (2 * heads * shape.head_dim + 3 * shape.intermediate_size)
    return 2 * (tokens * layer * shape.num_hidden_layers + logits * shape.hidden_size * shape.vocab_size)


def _rates(cost: Cost, tokens: int, flops: float) -> str:
    rate = flops / cost.seconds
    return (
        f"{tokens / cost.seconds:,.0f} response tokens/s, {rate / 1e12:.0f} TFLOP/s "
        f"({rate / PEAK_FLOPS:.0%} of an H100's or H200's), peak {cost.peak_gb:.1f} GB"
    )
