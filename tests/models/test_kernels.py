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
from rlx.models import flex, packing
from rlx.models.attention import SETTING
from rlx.models.layout import CLEAN, autoregressive_layout, canvas_layout, trace_layout
from rlx.models.norms import fuse_norms
from rlx.models.traces import whole_trace
from rlx.sampling import cache, varlen

on_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ARCHITECTURES = ["sdar", "llama", "Dream"]


@pytest.fixture(scope="module", params=ARCHITECTURES)
def folder(request, tmp_path_factory):
    return lively_model(tmp_path_factory.mktemp("model"), request.param)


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
        trace = whole_trace(prompt, completion)
        layouts.append(
            {
                "sdar": trace_layout(trace, size, MASK),
                "llama": autoregressive_layout(prompt, completion),
                "Dream": canvas_layout(trace, length, MASK, 1),
            }[kind]
        )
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
    for (first, start, count), (last, _, _) in pairwise(segments.T.tolist()):
        assert 0 <= last - first <= longest[0] and count <= longest[1]
        assert not causal or last - first == count
        q, k, v = query[first:last], key[start : start + count], value[start : start + count]
        output[first:last] = torch.nn.functional.scaled_dot_product_attention(
            *(each.transpose(0, 1) for each in (q, k, v)), is_causal=causal, scale=scale, enable_gqa=True
        ).transpose(0, 1)
    return output


def score_and_gradient(policy, prompts, completions, decoding):
    logprobs = torch.cat(policy.logprobs(prompts, completions, decoding))
    direction = torch.randn(len(logprobs), generator=torch.Generator().manual_seed(0))
    gradients = torch.autograd.grad(logprobs.cpu() @ direction, list(policy.network.parameters()))
    return logprobs.detach().cpu(), torch.cat([each.flatten() for each in gradients]).float().cpu()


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
    monkeypatch.setattr(cache, "masked_attention", None)
    monkeypatch.setattr(varlen, "varlen_attention", slow_varlen)
    monkeypatch.setattr(flex, "_kernel", lambda: slow_flex)
    for found, completion in zip(fast.generate(prompts, decoding, concurrency=5), expected, strict=True):
        assert replace(found, logprobs=[]) == replace(completion, logprobs=[])
        assert found.logprobs == pytest.approx(completion.logprobs, abs=1e-4)
    found = score_and_gradient(fast, prompts, expected, decoding)
    torch.testing.assert_close(found, scored, atol=2e-4, rtol=1e-4)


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
    long = policy.checkpoint.family != "full_attention"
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
def test_every_request_finishes_when_the_gpu_has_room_for_one_slot(folder, monkeypatch):
    policy, decoding = load_policy(folder, "bfloat16"), Decoding(max_new_tokens=12, stop_ids=[])
    prompts = random_prompts([8, 20, 4])
    alone = policy.generate(prompts, decoding, concurrency=1)
    monkeypatch.setattr(cache, "_MEMORY_SHARE", 0)
    assert cache.Cache(policy.network, 3, 32, 4).slots == 1
    assert policy.generate(prompts, decoding) == alone
