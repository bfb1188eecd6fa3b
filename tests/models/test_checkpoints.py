"""Finding, checking and loading a model."""

import json
import subprocess
import sys

import huggingface_hub
import pytest
import torch
from models.specimens import as_published, edit_config, lively_model, read_files, read_weights
from safetensors.torch import save_file

from rlx import Decoding, RlxError, load_policy
from rlx.models.checkpoint import read_checkpoint
from rlx.models.config import ModelConfig, PromptConfig
from rlx.models.source import PinnedModel, pin_model
from rlx.models.tiny import make_tiny_model

SHARD = "model-00002-of-00003.safetensors"


@pytest.fixture
def published(tmp_path):
    return as_published(lively_model(tmp_path / "model"))


def test_a_diffusion_model_stops_at_the_end_of_its_turn_only_if_told_to(published):
    (published / "generation_config.json").write_text('{"eos_token_id": [7]}')
    checkpoint = read_checkpoint(published)
    assert 7 not in (own := checkpoint.stop_ids(Decoding()))
    assert checkpoint.stop_ids(Decoding(stop_at_end_of_turn=True)) == [*own, 7]


def test_a_sharded_bfloat16_checkpoint_loads_without_its_code(published):
    assert pin_model(ModelConfig(path=str(published))) == PinnedModel(str(published), None, "sdar")
    for dtype in ("float32", "bfloat16"):
        network = load_policy(published, dtype, "cpu").network
        expected = {
            name: weight.to(getattr(torch, dtype)) for name, weight in read_weights(published).items()
        }
        torch.testing.assert_close(network.state_dict(), expected, atol=0, rtol=0)
        assert network.model.rotary_emb.inv_freq.dtype == torch.float32


def test_pinning_imports_no_torch(published):
    program = (
        "import sys, rlx.training.config, rlx.models.prompts, rlx.models.source as source;"
        "source.pin_model(source.ModelConfig(path=sys.argv[1]));"
        "print({'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, published], text=True) == "set()\n"


@pytest.mark.parametrize("file", ["config.json", SHARD, "model.safetensors.index.json", "tokenizer.json"])
@pytest.mark.parametrize("kept", [None, 0, 30, -3])
def test_a_missing_or_truncated_file_is_named(published, file, kept):
    if kept is None:
        (published / file).unlink()
    else:
        (published / file).write_bytes((published / file).read_bytes()[:kept])
    with pytest.raises(RlxError, match=file):
        pin_model(ModelConfig(path=str(published)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "nemotron_labs_diffusion"}, "not supported"),
        ({"model_type": "llama"}, "autoregressive family"),
        ({"use_sliding_window": True, "sliding_window": 8}, "sliding-window"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding-window"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic rotary"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"mask_token_id": None}, "mask_token_id"),
    ],
)
def test_what_would_run_wrongly_is_refused(published, changes, message):
    edit_config(published, **changes)
    with pytest.raises(RlxError, match=message):
        pin_model(ModelConfig(path=str(published)))


@pytest.mark.parametrize(
    "changes",
    [
        {"num_hidden_layers": 3},
        {"num_hidden_layers": 1},
        {"intermediate_size": 8},
        {"tie_word_embeddings": True},
    ],
)
def test_weights_must_fit_the_config(published, changes):
    edit_config(published, **changes)
    with pytest.raises(RlxError, match="do not fit"):
        load_policy(published)


def test_published_sdar_configs_may_omit_the_mask_and_state_an_unused_window(published):
    edit_config(
        published, mask_token_id=None, vocab_size=151936, sliding_window=4096, use_sliding_window=False
    )
    assert read_checkpoint(published).mask_id == 151669


def test_a_tied_head_may_be_stored_too(tmp_path):
    weights = read_weights(lively_model(tmp_path, "qwen3", tied=True))
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    save_file(weights, tmp_path / "model.safetensors")
    network = load_policy(tmp_path).network
    assert network.lm_head.weight is network.model.embed_tokens.weight


def test_a_chat_template_is_needed_only_by_that_format(published):
    (published / "tokenizer_config.json").write_text(json.dumps({}))
    assert pin_model(ModelConfig(path=str(published), prompt=PromptConfig(format="chatml")))
    with pytest.raises(RlxError, match="no chat template"):
        pin_model(ModelConfig(path=str(published)))


@pytest.mark.parametrize(
    "path", ["/no/model", "./model", "../a", "~/no-model", "a/b/c", "model", "here/model"]
)
def test_a_missing_local_path_is_not_asked_of_the_hub(path, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: pytest.fail("asked the hub"))
    with pytest.raises(RlxError, match="does not exist"):
        pin_model(ModelConfig(path=path))


def test_a_model_that_is_not_cached_fails_clearly_offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(RlxError, match="cannot be fetched"):
        pin_model(ModelConfig(path="nobody/nothing"))


def test_own_stop_tokens(tmp_path):
    sdar, llama = (read_checkpoint(lively_model(tmp_path / name, name)) for name in ("sdar", "llama"))
    assert sdar.stop_ids(Decoding()) == [256]
    assert llama.stop_ids(Decoding()) == [258, 256]
    assert llama.stop_ids(Decoding(stop_ids=[])) == []


def test_generated_weights_depend_on_the_seed_alone(tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        make_tiny_model(ModelConfig(), tmp_path / name, seed)
    assert read_files(tmp_path / "a") == read_files(tmp_path / "b") != read_files(tmp_path / "c")
    assert pin_model(ModelConfig(path=None)) is None
