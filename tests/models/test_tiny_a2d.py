"""What Tiny-A2D's published configs leave out. test_policy.py checks what the models compute."""

import json

import pytest
from models.specimens import MASK, lively_model, random_prompts

from rlx import Decoding, RlxError, load_policy
from rlx.models.checkpoint import read_checkpoint
from rlx.models.config import ModelConfig
from rlx.models.source import pin_model


def as_on_the_hub(folder):
    config = json.loads((lively_model(folder, "a2d-qwen3") / "config.json").read_text())
    del config["a2d_variant"], config["mask_token_id"]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("path", "architecture"),
    [
        ("bd3lm/Qwen3-0.6B-diffusion-mdlm-v0.1", "a2d-qwen3"),
        ("mdlm/models--dllm-hub--Qwen3-0.6B-diffusion-bd3lm-v0.1/snapshots/0a1b", "a2d-qwen3-bd3lm"),
    ],
)
def test_the_name_gives_the_variant_and_a_saved_model_remembers_it(tmp_path, path, architecture):
    policy = load_policy(as_on_the_hub(tmp_path / path))
    policy.save(tmp_path / "final")
    for checkpoint in (policy.checkpoint, read_checkpoint(tmp_path / "final")):
        assert (checkpoint.family, checkpoint.mask_id) == (
            ModelConfig(architecture=architecture).family,
            MASK,
        )
        assert checkpoint.model_type == "a2d-qwen3"


def test_an_unknown_or_another_variant_is_refused(tmp_path):
    with pytest.raises(RlxError, match='Put "a2d_variant"'):
        read_checkpoint(as_on_the_hub(tmp_path / "mdlm/mine"))
    with pytest.raises(RlxError, match="such as tiny-a2d"):
        pin_model(ModelConfig(architecture="sdar", path=str(as_on_the_hub(tmp_path / "my-bd3lm"))))


def test_bd3lms_response_starts_with_a_whole_block(tmp_path):
    policy = load_policy(lively_model(tmp_path, "a2d-qwen3-bd3lm"))
    decoding = Decoding(max_new_tokens=7, steps_per_block=1, stop_ids=[])
    for completion in policy.generate(random_prompts([1, 4, 6]), decoding):
        assert completion.step_map == [1] * 4 + [2] * 4
