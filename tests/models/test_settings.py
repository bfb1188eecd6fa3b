import pytest
from omegaconf import OmegaConf

from rlx import Decoding, RlxError
from rlx.models.config import ModelConfig
from rlx.training.config import TrainerConfig, WarmStartConfig

IMPOSSIBLE = {
    Decoding: "max_new_tokens=0 temperature=-1 top_k=-1 top_p=0 block_size=0 steps_per_block=0 strategy=best "
    "threshold=2 threshold=-1 stop_ids=[-1] horizon=-1 target=best pad_target_penalty=0 alg_temp=-1",
    ModelConfig: "architecture=gpt2 dtype=float16 max_prompt_tokens=0 tiny.hidden_size=30 tiny.kv_heads=3 "
    "prompt.format=plain prompt.start_with_think=true prompt.instructions.math=Solve",
    TrainerConfig: "shrink=0 post_num=-1 "
    "method=ppo steps_per_epoch=0 lr=0 adam_beta2=1 clip=0 kl_coef=-1 average_over=prompts "
    "advantage_scale=std max_group_accuracy=2 memory.zero_stage=4 memory.micro_batch_tokens=0",
    WarmStartConfig: "steps=-1 batch_size=0 target_accuracy=40 probe_every=0",
}


@pytest.mark.parametrize("schema", IMPOSSIBLE)
def test_impossible_values_are_refused_by_name(schema):
    schema().check("x")
    not_numbers = [f"{name}=nan" for name, value in vars(schema()).items() if isinstance(value, float)]
    for override in IMPOSSIBLE[schema].split() + not_numbers:
        merged = OmegaConf.merge(OmegaConf.structured(schema), OmegaConf.from_dotlist([override]))
        with pytest.raises(RlxError, match=f"^x.{override.partition('=')[0]}="):
            OmegaConf.to_object(merged).check("x")


def test_tracerl_needs_a_diffusion_model():
    TrainerConfig(name="grpo").check_family(ModelConfig(architecture="sdar").family)
    with pytest.raises(RlxError, match="trainer=grpo"):
        TrainerConfig(name="tracerl").check_family(ModelConfig(architecture="qwen2").family)
