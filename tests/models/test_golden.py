"""Parity with the published modelling and decoding code of SDAR, its mixture of experts, and LLaDA2."""

import json
from dataclasses import replace

import pytest
import torch
from models.specimens import random_prompts
from needs import shared
from safetensors.torch import load_file

from rlx import Completion, Decoding, load_policy
from rlx.sampling.cache import Cache, Window


@pytest.fixture(scope="module", params=["sdar", "sdar_moe", "llada2"])
def folder(request):
    return shared(f"golden/{request.param}")


@pytest.fixture(scope="module")
def policy(folder):
    return load_policy(folder)


@pytest.fixture(scope="module")
def cases(folder):
    return json.loads((folder / "generations.json").read_text())


def decoding_of(case):
    pick = {"temperature": 0} if case["pick"] == "argmax" else {"top_k": 1}
    copied = {key: case[key] for key in ("strategy", "block_size", "steps_per_block")}
    copied["threshold"] = case["threshold"] or 1.0
    return Decoding(max_new_tokens=case["gen_length"], stop_ids=[], **pick, **copied)


def has_arbitrary_order(case):
    return case["pick"] == "top_k_1" and case["strategy"] == "low_confidence_static"


@torch.no_grad()
def test_logits(policy, folder):
    expected = load_file(folder / "expected.safetensors")
    count, length = expected["input_ids"].shape
    cache = Cache(policy.network, count, length, int(expected["block_size"]))
    hidden = cache.run([Window(slot, 0, ids) for slot, ids in enumerate(expected["input_ids"].tolist())])
    logits = policy.network.lm_head.logits(hidden, 1).cpu()
    torch.testing.assert_close(logits, expected["logits"].flatten(0, 1), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("neighbours", "concurrency"), [([], 1), ([1, 17, 7], 8), ([1, 17, 7], 3)])
def test_decoding_alone_and_among_neighbours(policy, cases, neighbours, concurrency):
    others = [[token % 120 for token in prompt] for prompt in random_prompts(neighbours)]
    for case in cases:
        if has_arbitrary_order(case):
            continue
        prompts = [case["prompt"], *others, case["prompt"]]
        first, *_, last = policy.generate(prompts, decoding_of(case), concurrency=concurrency)
        for completion in (first, last):
            assert completion.tokens == case["tokens"], case["name"]
            assert completion.step_map == case["step_map"], case["name"]
            assert completion.logprobs == pytest.approx(case["logprobs"], abs=1e-4), case["name"]


def test_decoding_in_a_recorded_tie_order(policy, cases):
    for case in filter(has_arbitrary_order, cases):
        steps, start = case["step_map"], len(case["prompt"])
        choices = []
        for step in sorted(steps):
            block = (start + steps.index(step)) // 4
            masked = [when for i, when in enumerate(steps) if (start + i) // 4 == block and when >= step]
            choices.append([masked.index(step)])
        decoding = replace(decoding_of(case), strategy=lambda _, choices=choices: choices.pop(0))
        assert policy.generate([case["prompt"]], decoding)[0].tokens == case["tokens"]


def test_training_pass(policy, cases):
    for size in {case["block_size"] for case in cases}:
        alike = [case for case in cases if case["block_size"] == size]
        completions = [Completion(tokens=case["tokens"], step_map=case["step_map"]) for case in alike]
        scored = policy.logprobs([case["prompt"] for case in alike], completions, Decoding(block_size=size))
        for case, logprobs in zip(alike, scored, strict=True):
            assert logprobs.tolist() == pytest.approx(case["logprobs"], abs=1e-4), case["name"]
