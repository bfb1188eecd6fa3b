"""rlx's sampler against the plain ones."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

from torch.nn import functional

from rlx import Decoding, load_policy

from . import plain_samplers as plain
from .measure import Bench, alternate, require_close, reusing_memory, speed_up
from .plain_samplers import Prompts
from .workloads import (
    GROUP,
    SMALL,
    STATIC,
    TINY,
    Shape,
    generate,
    random_model,
    random_prompts,
    spread,
    stock_model,
)

Sampler = Callable[[Any, Prompts, Sequence[int], Decoding], list[list[int]]]
LLADA_8B = Shape(4096, 12288, 32, 32, 32, 128, 126464)


def one_at_a_time(bench: Bench) -> Iterator[str]:
    length = bench.size.prompts[0]
    # The baseline's sequences are alike and independent, so it is timed on every sixteenth.
    yield _compare(
        bench, "sdar", _in_batches(plain.blocks, 1), random_prompts([length] * 64), [length] * 64, STATIC, 16
    )


def padded_blocks(bench: Bench) -> Iterator[str]:
    yield _compare(bench, "sdar", plain.blocks, *_uneven(bench, bench.size.sampled_groups, GROUP), STATIC)


def canvases(bench: Bench) -> Iterator[str]:
    longest = bench.size.responses[1]
    decoding = replace(
        STATIC, max_new_tokens=longest, block_size=max(4, longest // 8), use_cache=True, horizon=longest // 2
    )
    for architecture in ("Dream", "llada"):
        sampler = _in_batches(partial(plain.canvases, dream=architecture == "Dream"), 2)
        work = _uneven(bench, bench.size.canvas_prompts, 1)
        yield f"{architecture} {_compare(bench, architecture, sampler, *work, decoding)}"
    yield from _equal_canvases(bench, decoding)


def _equal_canvases(bench: Bench, decoding: Decoding) -> Iterator[str]:
    """There is no padding to save, and no early end."""
    prompt, length = sum(bench.size.prompts) // 2, decoding.max_new_tokens
    sampler, prompts = partial(plain.canvases, dream=False), random_prompts([prompt] * 2)
    yield f"llada, equal lengths {_compare(bench, 'llada', sampler, prompts, [length] * 2, decoding)}"

    policy = load_policy(random_model(bench.folder, "llada", TINY, "float32"))
    sides = partial(sampler, stock_model(policy.network)), partial(generate, policy)
    for side, expected in zip(sides, _canvas_flops(TINY, prompt, decoding), strict=False):
        with mock.patch.object(functional, "linear", wraps=functional.linear) as linear:
            side(prompts[:1], [length], decoding)
        counted = sum(2 * call.args[0].numel() * len(call.args[1]) for call in linear.call_args_list)
        require_close("FLOPs", abs(counted - expected), 0)
    for name, shape in (("the CPU's model", SMALL), ("LLaDA-8B", LLADA_8B)):
        theirs, ours, least = _canvas_flops(shape, prompt, decoding)
        yield f"by FLOPs, for {name}: {theirs / ours:.2f}x, and at most {theirs / least:.2f}x"


def _canvas_flops(shape: Shape, prompt: int, decoding: Decoding) -> tuple[int, int, int]:
    """Of the weights' products for one canvas: the baseline's, rlx's, and the least that give these tokens.

    Every token feeds every other. So only two things could go: the first layer's projections, which
    depend on the token alone, and most of the last layer for tokens whose logits are not read.
    """
    size, steps, length = decoding.block_size, decoding.steps_per_block, decoding.max_new_tokens
    windows = [min(left, size + (decoding.horizon or 0)) for left in range(length, 0, -size)]
    tokens = sum(prompt + length + (steps - 1) * window for window in windows)
    read = len(windows) * size * (steps + 1) // 2
    query, key, mlp, head = (
        2 * shape.hidden_size * width
        for width in (
            shape.num_attention_heads * shape.head_dim,
            shape.num_key_value_heads * shape.head_dim,
            3 * shape.intermediate_size,
            shape.vocab_size,
        )
    )
    layers = tokens * shape.num_hidden_layers * (2 * query + 2 * key + mlp)
    spare = tokens * (query + 2 * key) + (tokens - read) * (2 * query + mlp)
    return layers + tokens * head, layers + read * head, layers + read * head - spare


def autoregressive(bench: Bench) -> Iterator[str]:
    yield _compare(
        bench, "qwen3", plain.autoregressive, *_uneven(bench, 2 * bench.size.sampled_groups, GROUP), STATIC
    )


def _uneven(bench: Bench, prompts: int, samples: int) -> tuple[Prompts, list[int]]:
    size = bench.size
    return random_prompts(spread(size.prompts, prompts), samples), spread(size.responses, prompts * samples)


def _in_batches(sampler: Sampler, size: int) -> Sampler:
    return lambda model, prompts, lengths, decoding: [
        tokens
        for first in range(0, len(prompts), size)
        for tokens in sampler(model, prompts[first : first + size], lengths[first : first + size], decoding)
    ]


def _compare(
    bench: Bench,
    architecture: str,
    sampler: Sampler,
    prompts: Prompts,
    lengths: list[int],
    decoding: Decoding,
    every: int = 1,
) -> str:
    size = bench.size
    _check(bench, architecture, sampler, decoding)
    policy = load_policy(random_model(bench.folder, architecture, size.sampled, size.dtype), size.dtype)
    stock = stock_model(policy.network)
    short = replace(decoding, max_new_tokens=decoding.block_size)
    for warm_up in (partial(sampler, stock), partial(generate, policy)):
        warm_up(prompts[:2], [decoding.block_size] * 2, short)
    with reusing_memory():
        theirs, ours = alternate(
            bench.rounds,
            lambda: sampler(stock, prompts[::every], lengths[::every], decoding),
            lambda: generate(policy, prompts, lengths, decoding),
        )
    return speed_up(theirs, ours, every)


def _check(bench: Bench, architecture: str, sampler: Sampler, decoding: Decoding) -> None:
    """Both write the same tokens at temperature 0. In float32, since bfloat16 reorders near ties."""
    shape = bench.size.sampled if bench.size.dtype == "float32" else SMALL
    policy = load_policy(random_model(bench.folder, architecture, shape, "float32"))
    prompts, lengths = random_prompts([13, 6]), [2 * decoding.block_size, decoding.block_size]
    decoding = replace(decoding, temperature=0, max_new_tokens=max(lengths), horizon=decoding.block_size // 2)
    ours = generate(policy, prompts, lengths, decoding)
    theirs = sampler(stock_model(policy.network), prompts, lengths, decoding)
    wrong = sum(each.tokens[:n] != tokens[:n] for each, tokens, n in zip(ours, theirs, lengths, strict=True))
    require_close("completions", wrong, 0)
