"""Mixtures of experts in their published layouts. test_golden.py has their parity."""

import json
import math
from dataclasses import replace

import pytest
import torch
from models.specimens import as_published, edit_config, lively_model, read_weights, stock_model
from safetensors.torch import load_file, save_file
from training.epochs import DECODING, graded, settings, train

from rlx import Decoding, RlxError, load_policy
from rlx.config.compose import compose
from rlx.estimates.sizes import model_sizes
from rlx.models.builtin import empty_network
from rlx.models.checkpoint import read_checkpoint
from rlx.models.config import LoraConfig
from rlx.models.expert_load import ExpertLoad, load_metrics
from rlx.models.layout import filler_layout
from rlx.models.merging import merge
from rlx.models.packing import score
from rlx.training.trainer import Trainer
from rlx.world import World

each_kind = pytest.mark.parametrize("kind", ["llada2_moe", "sdar_moe"])
BIAS, STOCK_BIAS = (f"model.layers.1.mlp.gate.{name}" for name in ("expert_bias", "e_score_correction_bias"))
INDEX = "model.safetensors.index.json"


def layout(folder):
    files = {file.name: load_file(file) for file in folder.glob("*.safetensors")}
    return {file: {name: each.shape for name, each in tensors.items()} for file, tensors in files.items()}


@each_kind
def test_shards_that_split_a_layers_experts_load_and_are_saved_as_they_came(tmp_path, kind):
    whole = load_policy(lively_model(tmp_path / "in", kind), "bfloat16", "cpu").network
    source = as_published(tmp_path / "in")
    assert all(any(".1.mlp.experts." in name for name in names) for names in layout(source).values())
    policy = load_policy(source, "bfloat16", "cpu")
    torch.testing.assert_close(
        *(dict(each.named_parameters()) for each in (policy.network, whole)), atol=0, rtol=0
    )

    policy.save(tmp_path / "out")
    assert layout(tmp_path / "out") == layout(source)
    saved = read_weights(tmp_path / "out")
    torch.testing.assert_close(saved, read_weights(source), atol=0, rtol=0, check_dtype=False)
    index = json.loads((tmp_path / "out" / INDEX).read_text())
    assert index["weight_map"] == json.loads((source / INDEX).read_text())["weight_map"]
    assert index["metadata"]["total_size"] == sum(each.nbytes for each in saved.values())


@pytest.mark.parametrize(
    "change",
    [
        lambda weights: weights.pop(BIAS),
        lambda weights: weights.pop("model.layers.1.mlp.experts.7.up_proj.weight"),
        lambda weights: weights.update(
            {
                "model.layers.1.mlp.experts.8.up_proj.weight": weights.pop(
                    "model.layers.1.mlp.experts.7.up_proj.weight"
                )
            }
        ),
        lambda weights: weights.update(
            {"model.layers.0.attention.query_key_value.weight": torch.ones(72, 32)}
        ),
    ],
)
def test_a_missing_or_misshapen_part_is_refused(tmp_path, change):
    weights = read_weights(lively_model(tmp_path, "llada2_moe"))
    change(weights)
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(RlxError, match="do not fit"):
        load_policy(tmp_path)


@pytest.mark.parametrize("change", [{"score_function": "softmax"}, {"use_bias": True}, {"n_group": None}])
def test_a_llada2_that_the_backbone_does_not_compute_is_refused(tmp_path, change):
    edit_config(lively_model(tmp_path, "llada2_moe"), **change)
    with pytest.raises(RlxError, match=next(iter(change))):
        read_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("kind", "ids", "expected"),
    [
        ("llada2_moe", {"pad_token_id": 156892, "vocab_size": 157184}, (156895, [156892], 32)),
        ("sdar_moe", {"eos_token_id": 151643, "vocab_size": 151936}, (151669, [151643], 4)),
    ],
)
def test_published_configs_omit_the_mask_the_block_size_and_llada2s_end(tmp_path, kind, ids, expected):
    edit_config(lively_model(tmp_path, kind), mask_token_id=None, **ids)
    checkpoint = read_checkpoint(tmp_path)
    assert (checkpoint.mask_id, checkpoint.stop_ids(Decoding()), checkpoint.own_block_size) == expected


@pytest.mark.parametrize("rank", [None, 2])
def test_the_routers_bias_stays_in_float32_through_every_copy(tmp_path, rank):
    base = lively_model(tmp_path / "base", "llada2_moe")
    bias = read_weights(base)[BIAS]
    assert not torch.equal(bias, bias.bfloat16().float())
    trainer = Trainer(
        base, settings(lr=0.03, weight_decay=0.1, lora=LoraConfig(rank=rank)), World(), "bfloat16"
    )
    train(trainer, graded(base, [[1, 0, 0]]))
    sampler, folder = load_policy(base, "bfloat16"), tmp_path / "epoch"
    trainer.copy_weights_to(sampler)
    folder.mkdir()
    trainer.save_weights(folder)
    if rank:
        merge(folder, folder := tmp_path / "final")
    networks = [trainer._network, sampler.network, load_policy(folder, "bfloat16").network]
    for copy in [read_weights(folder)[BIAS], *(each.get_buffer(STOCK_BIAS).cpu() for each in networks)]:
        torch.testing.assert_close(copy, bias, atol=0, rtol=0)


@each_kind
def test_adapters_merge_into_the_published_layout(tmp_path, kind):
    base = as_published(lively_model(tmp_path / "base", kind))
    trainer = Trainer(base, settings(lr=0.03, lora=LoraConfig(rank=2)), World(), "float32")
    samples = graded(base, [[1, 0, 0]])
    train(trainer, samples)
    (tmp_path / "epoch").mkdir()
    trainer.save_weights(tmp_path / "epoch")
    merge(tmp_path / "epoch", tmp_path / "final")
    assert layout(tmp_path / "final") == layout(base)
    pairs = [each.prompt_ids for each in samples], [each.completion for each in samples]
    before, trained, merged, shipped = (
        torch.cat(load_policy(tmp_path / name).logprobs(*pairs, DECODING))
        for name in ("base", "epoch", "final", "final/adapter")
    )
    assert (trained - before).abs().max() > 0.1 and torch.equal(shipped, trained)
    torch.testing.assert_close(merged, trained, atol=1e-4, rtol=0)


@each_kind
def test_expert_load_counts_the_routers_choices_and_no_padding(tmp_path, kind):
    network = load_policy(lively_model(tmp_path, kind), device="cpu").network
    stock, chosen, tokens = stock_model(tmp_path), [], list(range(1, 40))
    stock.model.layers[1].mlp.gate.register_forward_hook(lambda *call: chosen.append(call[-1][2]))
    stock(torch.tensor([tokens]))
    expected = chosen[0].flatten().bincount(minlength=8)

    load, filler = ExpertLoad(network), filler_layout()
    text = replace(
        filler, prefix=tuple(tokens[:-1]), tokens=filler.tokens + 39, positions=filler.positions + 38
    )
    with load.counting():
        score(network, [text, filler], 1.0, network.lm_head.weight)
    counts = load.take()
    assert counts[1].tolist() == expected.tolist() and load.take() == {}
    assert load_metrics([counts, counts])["experts/load/1"] == pytest.approx(expected.max().item() * 8 / 78)


def test_an_update_reports_a_collapsed_router(tmp_path):
    weights = read_weights(lively_model(tmp_path, "llada2_moe"))
    weights[BIAS][:2] = 9
    save_file(weights, tmp_path / "model.safetensors")
    trainer = Trainer(tmp_path, settings({"gradient_checkpointing": True}), World(), "float32")
    metrics = train(trainer, graded(tmp_path, [[1, 0, 0]]))
    found = {name: value for name, value in metrics.items() if name.startswith("experts/")}
    assert found == pytest.approx({"experts/max_load": 4, "experts/load/1": 4, "experts/idle": 0.75})


@pytest.mark.parametrize(
    ("preset", "kind", "sizes"),
    [
        (
            "llada2",
            "llada2_moe",
            {
                "num_hidden_layers": 20,
                "num_attention_heads": 16,
                "n_routed_experts": 256,
                "moe_intermediate_size": 512,
                "intermediate_size": 5120,
                "vocab_size": 157184,
            },
        ),
        (
            "sdar-moe",
            "sdar_moe",
            {
                "num_hidden_layers": 48,
                "num_attention_heads": 32,
                "num_experts": 128,
                "moe_intermediate_size": 768,
                "vocab_size": 151936,
            },
        ),
    ],
)
def test_estimates_count_all_parameters_and_the_experts_among_them(tmp_path, preset, kind, sizes):
    tiny = read_checkpoint(lively_model(tmp_path, kind)).backbone_config
    real = tiny | sizes | {"hidden_size": 2048, "head_dim": 128, "num_key_value_heads": 4}
    for config, overrides in ((real, []), (tiny, [f"model.path='{tmp_path}'"])):
        counts = {name: math.prod(each.shape) for name, each in empty_network(config).named_parameters()}
        (size,) = model_sizes(compose([f"model={preset}", *overrides]), {}).values()
        experts = sum(count for name, count in counts.items() if ".experts." in name)
        assert (size.parameters, size.experts) == pytest.approx((sum(counts.values()), experts), rel=1e-3)
        assert size.experts_used == (2 / 8 if overrides else 8 / (256 if preset == "llada2" else 128))
