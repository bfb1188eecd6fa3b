"""rlx's sampler against the plain ones."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from rlx import Decoding, load_policy

from . import plain_samplers as plain
from .measure import Bench, alternate, require_close, reusing_memory, speed_up
from .plain_samplers import Prompts
from .workloads import GROUP, SMALL, STATIC, generate, random_model, random_prompts, spread, stock_model

Sampler = Callable[[Any, Prompts, Sequence[int], Decoding], list[list[int]]]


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
