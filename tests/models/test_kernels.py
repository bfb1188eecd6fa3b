"""The GPU's attention against dense masks: its mask logic on any machine, and its kernels on a GPU."""

import copy
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from models.specimens import MASK, STOPS, lively_model, random_prompts

from rlx import Completion, Decoding, RlxError, load_policy
from rlx.kernels import SETTING
from rlx.models import flex, packing
from rlx.models.families import architectures
from rlx.models.layout import CLEAN
from rlx.models.norms import fuse_norms
from rlx.models.views import trace_views
from rlx.sampling import cache, groups, padded, varlen
from rlx.sampling.sequence import SpecialIds

on_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ARCHITECTURES = ["sdar", "llama", "Dream"]


@pytest.fixture(scope="module", params=ARCHITECTURES)
def folder(request, tmp_path_factory):
    return lively_model(tmp_path_factory.mktemp("model"), request.param)


@pytest.fixture
def cache_sizes(monkeypatch):
    sizes, make = [], cache.Cache.__init__
    monkeypatch.setattr(
        cache.Cache, "__init__", lambda self, *rest: make(self, *rest) or sizes.append(self.size)
    )
    return sizes


def as_the_kernel_reads(mask):
    """Full squares are seen whole, partial ones through the mask's function, and the rest not at all."""

    def squares(counts, columns):
        listed = torch.arange(columns.shape[-1]) < counts[0, 0, :, None]
        chosen = torch.zeros_like(listed).scatter_(1, columns[0, 0].long(), listed)
        return chosen.repeat_interleave(flex.SQUARE, 0).repeat_interleave(flex.SQUARE, 1)

    partial = squares(mask.kv_num_blocks, mask.kv_indices)
    full = squares(mask.full_kv_num_blocks, mask.full_kv_indices)
    assert not (partial & full).any()
    places = torch.arange(len(full))
    return full | partial & mask.mask_mod(0, 0, places[:, None], places)


@settings(max_examples=15)
@given(
    kind=st.sampled_from(ARCHITECTURES),
    size=st.sampled_from([4, 3, 32]),
    lengths=st.lists(st.tuples(st.sampled_from([1, 6, 300]), st.integers(1, 90)), min_size=1, max_size=3),
)
def test_the_block_mask_follows_the_layouts_rule(kind, size, lengths):
    layouts = []
    for prompt_length, length in lengths:
        (prompt,), steps = random_prompts([prompt_length]), random_prompts([length], length)[0]
        completion = Completion(tokens=[7] * length, step_map=[step % 3 for step in steps])
        family, decoding = architectures()[kind].family, Decoding(block_size=size, max_new_tokens=length)
        views = trace_views(family, prompt_length, completion, decoding)
        layouts += family.layouts(prompt, completion.tokens, views, decoding, SpecialIds(MASK))
    # Tokens are replaced by their row in this table: group, sequence (-1 in a prefix), block and stream.
    table, prefixes, numbered = [], {}, []
    for number, layout in enumerate(layouts):
        if layout.prefix not in prefixes:
            first = len(table)
            table += [(first, -1, place // layout.block_size, CLEAN) for place in range(len(layout.prefix))]
            prefixes[layout.prefix] = first, tuple(range(first, len(table)))
        group, prefix = prefixes[layout.prefix]
        numbered.append(replace(layout, prefix=prefix, tokens=len(table) + np.arange(len(layout.tokens))))
        rows = zip(layout.positions // layout.block_size, layout.streams, strict=True)
        table += [(group, number, *row) for row in rows]
    run = packing.pack(numbered)
    group, sequence, block, stream = np.array(table)[run.tokens].T
    related = (group[:, None] == group) & ((sequence[:, None] == sequence) | (sequence == -1))
    earlier_and_clean = (block < block[:, None]) & (stream == CLEAN)
    same_copy = (block == block[:, None]) & (stream == stream[:, None])

    found = as_the_kernel_reads(flex.FlexAttention(run.spans, torch.device("cpu")).mask).numpy()
    expected = np.eye(len(found), dtype=bool)
    expected[: len(table), : len(table)] = related & (earlier_and_clean | same_copy)
    assert (found == expected).all()


def slow_flex(query, key, value, block_mask, **options):
    visible = as_the_kernel_reads(block_mask)
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, visible, **options)


def slow_varlen(query, key, value, segments, longest, causal, scale):
    # The kernel leaves rows that are in no segment unwritten.
    output = torch.full_like(query, torch.nan)
    logsumexp = output[:, :, :1].clone()
    assert (segments[0].diff() >= 0).all()
    for (first, start, count), (last, _, _) in pairwise(segments.T.tolist()):
        assert 0 <= last - first <= longest[0] and count <= longest[1]
        assert not causal or last - first == count
        q, k, v = query[first:last], key[start : start + count], value[start : start + count]
        output[first:last] = torch.nn.functional.scaled_dot_product_attention(
            *(each.transpose(0, 1) for each in (q, k, v)), is_causal=causal, scale=scale, enable_gqa=True
        ).transpose(0, 1)
        if not causal:
            logsumexp[first:last] = (scale * torch.einsum("qhd,khd->qhk", q, k)).logsumexp(-1, keepdim=True)
    return output, logsumexp


def score_and_gradient(policy, prompts, completions, decoding):
    logprobs = torch.cat(policy.logprobs(prompts, completions, decoding))
    direction = torch.randn(len(logprobs), generator=torch.Generator().manual_seed(0))
    gradients = torch.autograd.grad(logprobs.cpu() @ direction, list(policy.network.parameters()))
    return logprobs.detach().cpu(), torch.cat([each.flatten() for each in gradients]).float().cpu()


@pytest.mark.parametrize("folder", [*ARCHITECTURES, "llada2_moe", "a2d-qwen3-bd3lm"], indirect=True)
def test_the_gpu_path_with_its_two_kernels_written_out_equals_the_dense_one(folder, monkeypatch):
    dense = load_policy(folder, device="cpu")
    decoding = Decoding(max_new_tokens=12, threshold=0.1, stop_ids=STOPS, use_cache=True, horizon=3)
    prompts = [prompt for prompt in random_prompts([9, 1, 22, 3]) for _ in range(2)]
    expected = dense.generate(prompts, decoding, concurrency=5)
    scored = score_and_gradient(dense, prompts, expected, decoding)

    fast = copy.deepcopy(dense)
    fuse_norms(fast.network)
    for module in (cache, packing):
        monkeypatch.setattr(module, "has_fast_kernels", lambda _: True)
    monkeypatch.setattr(padded, "masked_attention", None)
    monkeypatch.setattr(varlen, "varlen_attention", slow_varlen)
    monkeypatch.setattr(flex, "_kernel", lambda: slow_flex)
    for found, completion in zip(fast.generate(prompts, decoding, concurrency=5), expected, strict=True):
        assert replace(found, logprobs=[]) == replace(completion, logprobs=[])
        assert found.logprobs == pytest.approx(completion.logprobs, abs=1e-4)
    found = score_and_gradient(fast, prompts, expected, decoding)
    torch.testing.assert_close(found, scored, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("folder", ["sdar", "llama", "a2d-qwen3-bd3lm"], indirect=True)
def test_a_prompt_stored_once_gives_what_its_copies_give(folder, fast, monkeypatch, cache_sizes):
    policy, decoding = load_policy(folder, device="cpu"), Decoding(threshold=0.1, stop_ids=STOPS)
    # One response in each group outlasts the next groups, which then find no room for their prompt.
    counts, lengths = [9, 1, 3, 3, 3, 3], [61, 8, 30, 23, 36, 17]
    prompts = [p for p, count in zip(random_prompts(lengths), counts, strict=True) for _ in range(count)]
    budgets = [2 if prompt is before else 10 for before, prompt in pairwise([None, *prompts])]
    monkeypatch.setenv(cache.SHARE_PROMPTS, "0")
    expected = policy.generate(prompts, decoding, budgets=budgets)

    monkeypatch.delenv(cache.SHARE_PROMPTS)
    monkeypatch.setattr(cache, "has_fast_kernels", lambda _: fast)
    monkeypatch.setattr(varlen, "varlen_attention", slow_varlen)
    monkeypatch.setattr(varlen, "_BLOCKS_TOGETHER", 4)
    smaller = groups.Groups.smaller
    for room in (6, 3):
        monkeypatch.setattr(groups.Groups, "smaller", lambda *a, n=room: smaller(*a)._replace(prompts=n))
        completions = policy.generate(prompts, decoding, budgets=budgets, concurrency=14)
        for found, completion in zip(completions, expected, strict=True):
            assert replace(found, logprobs=[]) == replace(completion, logprobs=[])
            assert found.logprobs == pytest.approx(completion.logprobs, abs=1e-4)
    assert [size.prompts for size in cache_sizes] == [0, 6, 3]


def test_only_samples_of_long_prompts_share_them(tmp_path, cache_sizes):
    policy, decoding = load_policy(lively_model(tmp_path), device="cpu"), Decoding(max_new_tokens=8)
    for lengths, samples in (([32, 20], 8), ([32, 20], 1), ([32, 3], 8)):
        policy.generate([prompt for prompt in random_prompts(lengths) for _ in range(samples)], decoding)
    assert [size.rows for size in cache_sizes] == [2 * 32 + 16 * 8, 2 * 40, 16 * 40]


@pytest.mark.parametrize("change", [lambda each: each.transpose(0, 1), lambda each: each / np.log(2)])
def test_a_kernel_with_another_log_sum_exp_is_refused(monkeypatch, change):
    def changed(*arguments):
        output, logsumexp = slow_varlen(*arguments)
        return output, change(logsumexp)

    monkeypatch.setattr(varlen, "varlen_attention", changed)
    with pytest.raises(RlxError, match=f"misreads.*{cache.SHARE_PROMPTS}=0"):
        varlen.require_partial_attention.__wrapped__(torch.device("cpu"), torch.float32)


def test_a_kernel_that_takes_lengths_from_its_offsets_is_refused(monkeypatch):
    def cumulative(query, key, value, segments, *rest):
        counts = torch.minimum(segments[2], segments[1].diff(append=segments[1, -1:]))
        return slow_varlen(query, key, value, torch.stack([*segments[:2], counts]), *rest)

    monkeypatch.setattr(varlen, "varlen_attention", cumulative)
    with pytest.raises(RlxError, match=f"misreads.*{SETTING}=dense"):
        varlen.require_shared_keys.__wrapped__(torch.device("cpu"), torch.float32)


def test_this_torch_has_the_flash_attention_arguments_that_are_used():
    arguments = [each.name for each in torch.ops.aten._flash_attention_forward.default._schema.arguments]
    assert " ".join(arguments[3:11]) == (
        "cum_seq_q cum_seq_k max_q max_k dropout_p is_causal return_debug_mask scale"
    )
    assert "seqused_k" in arguments


def test_an_unknown_choice_of_attention_is_refused(folder, monkeypatch):
    monkeypatch.setenv(SETTING, "flex")
    with pytest.raises(RlxError, match=f"{SETTING}.*dense"):
        load_policy(folder).generate([[1]], Decoding())


@on_a_gpu
def test_the_kernels_are_as_close_to_float32_as_dense_masks_are_and_repeat_exactly(folder, monkeypatch):
    policy, exact = load_policy(folder, "bfloat16"), load_policy(folder, "bfloat16")
    exact.network.float()
    long = not policy.checkpoint.family.has_canvas
    decoding = Decoding(max_new_tokens=200 if long else 12, threshold=0.1, stop_ids=[3])
    prompts = [prompt for prompt in random_prompts([301, 1, 130, 6]) for _ in range(8)]

    def errors():
        completions = policy.generate(prompts, decoding, concurrency=20)
        logprobs, gradient = score_and_gradient(policy, prompts, completions, decoding)
        true_logprobs, true_gradient = score_and_gradient(exact, prompts, completions, decoding)
        sampled = torch.tensor([value for completion in completions for value in completion.logprobs])
        gaps = [(each - true_logprobs).abs().mean() for each in (sampled, logprobs)]
        return torch.stack([*gaps, (gradient - true_gradient).norm() / true_gradient.norm()]), gradient

    fast, gradient = errors()
    again, same_gradient = errors()
    assert torch.equal(fast[:2], again[:2]) and torch.equal(gradient, same_gradient)
    monkeypatch.setenv(SETTING, "dense")
    dense, _ = errors()
    assert (fast < 1.5 * dense).all(), (fast, dense)


@on_a_gpu
@pytest.mark.parametrize("folder", ["sdar", "llama"], indirect=True)
def test_shared_prompts_are_as_close_to_float32_as_copies_are_and_repeat_exactly(
    folder, monkeypatch, cache_sizes
):
    policy, exact = load_policy(folder, "bfloat16"), load_policy(folder, "bfloat16")
    exact.network.float()
    decoding = Decoding(max_new_tokens=64, threshold=0.1, stop_ids=[3])
    prompts = [prompt for prompt in random_prompts([301, 9, 130, 6, 200]) for _ in range(8)]

    @torch.no_grad()
    def error(choice):
        monkeypatch.setenv(cache.SHARE_PROMPTS, choice)
        completions = policy.generate(prompts, decoding, concurrency=28)
        sampled = torch.tensor([value for completion in completions for value in completion.logprobs])
        return (sampled - torch.cat(exact.logprobs(prompts, completions, decoding)).cpu()).abs().mean()

    copied, shared, again = map(error, "011")
    assert shared == again and shared < 1.3 * copied, (copied, shared, again)
    assert cache_sizes[1].rows < cache_sizes[0].rows / 2


@on_a_gpu
def test_every_request_finishes_when_the_gpu_has_room_for_one_slot(folder, monkeypatch):
    policy, decoding = load_policy(folder, "bfloat16"), Decoding(max_new_tokens=12, stop_ids=[])
    prompts = random_prompts([8, 20, 4])
    alone = policy.generate(prompts, decoding, concurrency=1)
    monkeypatch.setattr(cache, "_MEMORY_SHARE", 0)
    assert cache.Cache(policy.network, 3, 32, 4).slots == 1
    assert policy.generate(prompts, decoding) == alone
