"""Compiled layers and partial recomputation, against the stock model."""

import copy
from functools import cache

import pytest
import torch
from models.specimens import lively_model, random_prompts

from rlx import Decoding, RlxError, load_policy
from rlx.models import fused, lora, recompute
from rlx.models.config import LoraConfig

on_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DECODING = Decoding(max_new_tokens=8, stop_ids=[])


def scores_and_gradient(policy, prompts, completions):
    logprobs = torch.cat(policy.logprobs(prompts, completions, DECODING))
    weights = [each for each in policy.network.parameters() if each.requires_grad]
    gradients = torch.autograd.grad(
        (logprobs * torch.arange(len(logprobs)).to(logprobs).cos()).sum(), weights
    )
    return logprobs.detach(), torch.cat([each.flatten() for each in gradients]).float()


def add_trained_adapters(policy):
    adapter = lora.choose_adapter(policy.network, policy.checkpoint, LoraConfig(rank=4))
    lora.add_adapter(policy.network, policy.checkpoint, adapter)
    with torch.no_grad():
        for name, weight in policy.network.named_parameters():
            if "lora_B" in name:
                weight.copy_(torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)) / 20)


@pytest.mark.parametrize(("architecture", "adapters"), [("sdar", False), ("qwen2", True), ("llada", False)])
def test_a_layer_is_traced_once_for_all_depths_and_lengths(architecture, adapters, tmp_path, monkeypatch):
    stock = load_policy(lively_model(tmp_path, architecture), device="cpu")
    ours = copy.deepcopy(stock)
    fused.compile_layers(ours.network)
    for policy in (stock, ours) if adapters else ():
        add_trained_adapters(policy)
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    torch._dynamo.reset()
    monkeypatch.setattr(
        fused, "_compiled", cache(lambda f: torch.compile(f, fullgraph=True, backend=backend))
    )
    assert list(ours.network.state_dict()) == list(stock.network.state_dict())
    for prompts in (random_prompts([9, 3]), random_prompts([21])):
        completions = stock.generate(prompts, DECODING)
        torch.testing.assert_close(
            *(scores_and_gradient(each, prompts, completions) for each in (ours, stock))
        )
    # Under adapters, the first layer's input alone needs no gradient. The head has one more.
    assert len(graphs) == (5 if adapters else 3)


@pytest.mark.parametrize(("free", "recomputed"), [(4e9, 3), (4e9 + 2e8, 1), (80e9, 0)])
def test_only_layers_without_room_are_recomputed_and_the_gradient_is_the_same(
    free, recomputed, tmp_path, monkeypatch
):
    policy = load_policy(lively_model(tmp_path, "sdar", layers=3), device="cpu")
    prompts = random_prompts([9])
    completions = policy.generate(prompts, DECODING)
    expected = scores_and_gradient(policy, prompts, completions)

    passes = []
    for layer in policy.network.model.layers:
        layer.mlp.register_forward_pre_hook(lambda *_: passes.append(None))
    # Each layer leaves 100 MB of activations.
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: 1e8 * len(passes))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: 0)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free, 80e9))
    recompute.recompute_layers(policy.network, only_as_needed=True)
    torch.testing.assert_close(scores_and_gradient(policy, prompts, completions), expected, atol=0, rtol=0)
    assert len(passes) == 3 + recomputed


def test_an_unknown_choice_of_compiling_is_refused(monkeypatch):
    monkeypatch.setenv(fused.COMPILE, "yes")
    with pytest.raises(RlxError, match=fused.COMPILE):
        fused.fuse(torch.nn.Linear(1, 1))


@on_a_gpu
@pytest.mark.parametrize(("architecture", "adapters"), [("sdar", False), ("qwen2", True)])
def test_compiled_layers_are_as_close_to_float32_and_repeat_exactly(
    architecture, adapters, tmp_path, monkeypatch
):
    folder, policies = lively_model(tmp_path, architecture), []
    for choice in "001":
        monkeypatch.setenv(fused.COMPILE, choice)
        policies.append(load_policy(folder, "bfloat16"))
        if adapters:
            add_trained_adapters(policies[-1])
    exact, stock, compiled = policies
    exact.network.float()
    assert isinstance(compiled.network.model.layers[0], fused.CompiledLayer)
    prompts = [prompt for prompt in random_prompts([130, 1, 6]) for _ in range(8)]

    def errors(policy):
        completions = policy.generate(prompts, DECODING)
        sampled = torch.tensor([value for each in completions for value in each.logprobs], device="cuda")
        (scored, gradient), (true, slope) = (
            scores_and_gradient(each, prompts, completions) for each in (policy, exact)
        )
        gaps = [(each - true).abs().mean() for each in (sampled, scored)]
        return torch.stack([*gaps, (gradient - slope).norm() / slope.norm()]), gradient

    found, gradient = errors(compiled)
    assert (found < 1.5 * errors(stock)[0]).all()
    recompute.recompute_layers(compiled.network, only_as_needed=False)
    assert torch.equal(errors(compiled)[1], gradient)
