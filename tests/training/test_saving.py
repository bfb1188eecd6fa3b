import json
import resource
import shutil

import pytest
import torch
from models.specimens import as_published, lively_model, read_files, read_weights
from safetensors.torch import load_file, save_file
from training.epochs import GRPO, graded, settings, train
from training.ranks import save
from transformers import AutoModelForCausalLM

from rlx import RlxError, load_policy
from rlx.training.trainer import Trainer
from rlx.world import World


def trained(folder, dtype="float32"):
    trainer = Trainer(folder, settings(**GRPO), World(), dtype)
    train(trainer, graded(folder))
    return trainer


def test_untrained_weights_leave_as_they_came_even_if_their_folder_is_gone(tmp_path):
    source = as_published(lively_model(tmp_path / "source"))
    files, weights = read_files(source), read_weights(source)
    (source / "receipt.json").write_text("{}")
    trainer = Trainer(source, settings(), World(), "bfloat16")
    shutil.rmtree(source)
    trainer.save_weights(tmp_path)
    saved = read_files(tmp_path)
    assert saved.keys() == files.keys()
    assert len({file.stat().st_mode for file in tmp_path.iterdir()}) == 1
    for name in files:
        if name.endswith(".json"):
            assert json.loads(saved[name]) == json.loads(files[name])
    torch.testing.assert_close(read_weights(tmp_path), weights, atol=0, rtol=0)


def test_shards_are_kept_and_only_the_dtype_changes(tmp_path):
    source = as_published(lively_model(tmp_path / "source"))
    trainer = trained(source)
    save(trainer, tmp_path)
    out = tmp_path / "weights"
    config, index = (
        json.loads((out / name).read_text()) for name in ("config.json", "model.safetensors.index.json")
    )
    assert config == json.loads((source / "config.json").read_text()) | {"torch_dtype": "float32"}
    assert index["metadata"]["total_size"] == sum(weight.nbytes for weight in read_weights(out).values())
    assert all(name in load_file(out / file) for name, file in index["weight_map"].items())
    sampler = load_policy(source, device="cpu")
    trainer.copy_weights_to(sampler)
    torch.testing.assert_close(sampler.network.state_dict(), read_weights(out), atol=0, rtol=0)


@pytest.mark.parametrize("stores_extras", [False, True])
def test_a_tied_model_is_saved_with_the_same_names_and_loads_in_transformers(tmp_path, stores_extras):
    source = lively_model(tmp_path / "source", "llama", tied=True)
    weights = read_weights(source)
    if stores_extras:
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
        weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(4)
        save_file(weights, source / "model.safetensors")
    save(trained(source), tmp_path)
    saved = read_weights(tmp_path / "weights")
    assert saved.keys() == weights.keys()
    head = AutoModelForCausalLM.from_pretrained(tmp_path / "weights").lm_head.weight
    assert torch.equal(head, saved["model.embed_tokens.weight"])
    assert not torch.equal(head, weights["model.embed_tokens.weight"])


@pytest.mark.parametrize("file", ["optimizer.json", "model.norm.weight.safetensors"])
def test_truncated_or_missing_state_is_named(tmp_path, file):
    save(trained(lively_model(tmp_path / "source")), tmp_path)
    damaged = tmp_path / "state" / file
    for damage in (lambda: damaged.write_bytes(damaged.read_bytes()[:-4]), damaged.unlink):
        damage()
        with pytest.raises(RlxError, match=file):
            Trainer(tmp_path / "weights", settings(), World(), "float32").load_state(tmp_path / "state")


def test_running_out_of_room_is_a_clear_error(tmp_path):
    trainer = trained(lively_model(tmp_path / "source"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        for write in (trainer.save_weights, trainer.save_state):
            with pytest.raises(RlxError, match="free space"):
                write(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
