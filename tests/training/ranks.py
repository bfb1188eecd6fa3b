"""What each rank runs for test_zero.py. The same functions, run by one process, give the expected results."""

import json
import os
import pickle
import sys
import weakref
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
from training.epochs import DECODING, GRPO, OWN_METHOD, replay, settings, train
from training.pairings import learn_from_pairs

from rlx import RlxError, load_policy
from rlx.algorithms.supervised import warm_start
from rlx.models import deferred
from rlx.models.checkpoint import read_checkpoint
from rlx.models.config import LoraConfig
from rlx.training.config import WarmStartConfig
from rlx.training.loop import StepLoop
from rlx.training.scorer import Scorer
from rlx.training.trainer import Trainer
from rlx.training.value_config import ValueConfig
from rlx.world import World

# Three steps of several micro-batches, with a gradient that is clipped.
RECIPE = {"steps_per_epoch": 3, "weight_decay": 0.1, "max_grad_norm": 0.5}
# name: (model, dtype, memory settings)
CASES = {
    "zero1": ("untied", "float32", {"zero_stage": 1}),
    "zero2": ("tied", "float32", {"zero_stage": 2}),
    "zero2-overlap": ("untied", "float32", {"zero_stage": 2}),
    "zero3": ("untied", "float32", {"zero_stage": 3}),
    "zero2-offload": ("untied", "float32", {"zero_stage": 2, "offload": True}),
    "zero3-offload": ("tied", "float32", {"zero_stage": 3, "offload": True, "gradient_checkpointing": True}),
    "zero2-bfloat16": ("untied", "bfloat16", {"zero_stage": 2}),
    "zero3-bfloat16": ("untied", "bfloat16", {"zero_stage": 3, "gradient_checkpointing": True}),
    "zero2-llada": ("llada", "float32", {"zero_stage": 2}),
    "zero3-dream": ("Dream", "float32", {"zero_stage": 3}),
    "zero2-lora": ("qwen2", "float32", {"zero_stage": 2}),
    "zero3-lora": ("qwen2", "bfloat16", {"zero_stage": 3, "gradient_checkpointing": True}),
    "zero3-plain": ("mistral", "float32", {"zero_stage": 3, "gradient_checkpointing": True}),
    "zero3-llada2": ("llada2_moe", "float32", {"zero_stage": 3, "gradient_checkpointing": True}),
    "zero3-moe-lora": ("sdar_moe", "float32", {"zero_stage": 3}),
}
# LLaDA's rows of one response go to several ranks. Dream's responses have one row each, so ranks are idle.
REPLAYS = {"llada": {"shrink": 2, "post_num": 1}, "Dream": {"shrink": 12}}
# By model type.
RECIPES = REPLAYS | {"qwen2": GRPO | {"lora": LoraConfig(rank=2)}, "mistral": GRPO}
RECIPES |= {"llada2_moe": {}, "sdar_moe": {"lora": LoraConfig(rank=2), "max_grad_norm": 0.1}}


def new_trainer(weights, world, dtype="float32", memory=None):
    recipe = RECIPE | RECIPES.get(read_checkpoint(weights).model_type, {})
    return Trainer(weights, settings({"micro_batch_tokens": 60} | (memory or {}), **recipe), world, dtype)


def save(trainer, folder):
    for part, write in (("weights", trainer.save_weights), ("state", trainer.save_state)):
        (folder / part).mkdir(parents=True, exist_ok=True)
        write(folder / part)


def restore(folder, *arguments):
    trainer = new_trainer(folder / "weights", *arguments)
    trainer.load_state(folder / "state")
    return trainer


def two_epochs(root, name, world, model, dtype, memory):
    """An uneven epoch, saved after its first step; then one whose steps have work for only one rank."""
    uneven, sparse, constant = pickle.loads((root / f"{model}.pickle").read_bytes())
    trainer = new_trainer(root / model, world, dtype, memory)
    # Rounded rotary frequencies would part the trainer from the sampler, but only at long lengths.
    assert {buffer.dtype for buffer in trainer._engine.forward.buffers()} == {torch.float32}
    snapshots = []

    def keep(loop):
        if loop.totals.get("steps") == 1:
            save(trainer, root / name / "warned")
            snapshots.append(json.dumps(loop.snapshot()))

    metrics = [
        train(trainer, uneven, StepLoop(may_stop=keep)),
        train(trainer, constant),
        train(trainer, sparse),
    ]
    (snapshot,) = snapshots
    save(trainer, root / name / "end")
    sampler = load_policy(root / model, dtype)
    trainer.copy_weights_to(sampler)
    saved = load_policy(root / name / "end/weights", dtype).network.state_dict()
    copied = all(torch.equal(weight, saved[key]) for key, weight in sampler.network.state_dict().items())
    return {"metrics": metrics, "snapshot": snapshot, "copied": copied}


def finish(root, source, name, snapshot, world, model, dtype, memory):
    uneven, sparse, _ = pickle.loads((root / f"{model}.pickle").read_bytes())
    trainer = restore(root / source / "warned", world, dtype, memory)
    metrics = train(trainer, uneven, StepLoop(json.loads(snapshot)))
    train(trainer, sparse)
    save(trainer, root / name / "resumed")
    return metrics


def warm_up(root, name, world):
    examples = [([1, 2, first], [first, first + 1, 0]) for first in range(30, 35)]
    cfg = WarmStartConfig(steps=2, batch_size=4, lr=1e-3, target_accuracy=1.0, probe_every=1)
    trainer_cfg = settings({"zero_stage": 3})
    trainer = Trainer(root / "untied", replace(trainer_cfg, lr=cfg.lr), world, "float32")
    metrics = warm_start(trainer, examples, cfg, DECODING, StepLoop(), seed=0)
    (root / name).mkdir(exist_ok=True)
    trainer.save_weights(root / name)
    return metrics


def with_every_term(root, name, world):
    """Stale responses under a value model, a reference and a ratio over rows that lie on several ranks."""
    fields = {"ratio": "sequence", "reference_kl_coef": 0.1, "reference_kl_in": "returns", "shrink": 3}
    memory = {"micro_batch_tokens": 60, "zero_stage": 3}
    cfg = settings(memory, steps_per_epoch=2, value=ValueConfig(enabled=True, lr=1e-3), **fields)
    stale = [
        replace(each, versions=[0]) for each in pickle.loads((root / "llada.pickle").read_bytes())[0][:7]
    ]
    policy = Trainer(root / "llada", cfg, world, "float32")
    value = Trainer(root / "llada", cfg.for_value(), world, "float32", scalar_head=True)
    frozen = Scorer(root / "llada", cfg, world, "float32")
    # In the second epoch the values, the weights for the lag and the KL penalty are no longer trivial.
    for epoch in (2, 3):
        metrics = train(policy, stale, epoch=epoch, value=value, reference=frozen, behaviour=frozen)
    save(policy, root / name / "policy")
    save(value, root / name / "value")
    return metrics


def with_own_method(root, name, world, stage):
    """A loss that pools over views which lie on several ranks. At stage 3 it trains adapters."""
    fields = GRPO | OWN_METHOD | {"lora": LoraConfig(rank=2 if stage == 3 else None), "steps_per_epoch": 2}
    cfg = settings({"micro_batch_tokens": 60, "zero_stage": stage}, **fields)
    policy, frozen = (kind(root / "llada", cfg, world, "float32") for kind in (Trainer, Scorer))
    metrics = train(policy, pickle.loads((root / "llada.pickle").read_bytes())[0][:4], reference=frozen)
    save(policy, root / f"{name}{stage}")
    return metrics


def is_freed(root, world, stage):
    trainer = new_trainer(root / "untied", world, "float32", {"zero_stage": stage})
    train(trainer, pickle.loads((root / "untied.pickle").read_bytes())[0][:4])
    parameters = [weakref.ref(parameter) for parameter in trainer._network.parameters()]
    trainer.close()
    return not any(parameter() is not None for parameter in parameters)


def experts_in_bfloat16(root, world):
    """The most whole parameters that exist while loading, and the dtypes that the routers end up with."""
    from rlx.training import zero

    whole, read = [], []

    def fill(parameter):
        # Nothing was read before its turn.
        assert parameter.isnan().all()
        deferred.fill(parameter)
        read.append(parameter)
        whole.append(sum(each.numel() > 0 for each in read))

    with mock.patch.object(zero, "fill", fill):
        trainer = new_trainer(root / "llada2_moe", world, "bfloat16", {"zero_stage": 3})
    train(trainer, pickle.loads((root / "llada2_moe.pickle").read_bytes())[1])
    save(trainer, root / "experts")
    router = trainer._network.model.layers[0].mlp.gate
    return [max(whole), str(router.weight.dtype), str(router.e_score_correction_bias.dtype)]


def failure(action, *arguments):
    try:
        action(*arguments)
    except RlxError as error:
        return str(error)
    return "no error"


def failures(root, world, memory):
    trainer = new_trainer(root / "untied", world, "float32", memory)
    uneven = pickle.loads((root / "untied.pickle").read_bytes())[0]
    examples = replay(trainer, uneven[:1])
    # The root of zero is finite, and its slope is not.
    gradient = failure(trainer.step, examples, DECODING, lambda _, x: ((x - x.detach()).sum().sqrt(), {}))
    return {"gradient": gradient, "write": failure(trainer.save_weights, root / "blocked")}


def behave_like_a_large_model():
    """At the usual thresholds, a tiny model would fit in one chunk and one bucket, and never be released."""
    from rlx.models import network
    from rlx.training import zero

    network.LOGITS_AT_ONCE = 260 * 5
    usual = zero._settings

    def scaled_down(*arguments):
        config = usual(*arguments)
        config["zero_optimization"] |= {
            "reduce_bucket_size": 5000,
            "sub_group_size": 10000,
            "stage3_param_persistence_threshold": 16,
            "stage3_max_reuse_distance": 0,
            "stage3_prefetch_bucket_size": 2000,
        }
        return config

    zero._settings = scaled_down


def main(root):
    behave_like_a_large_model()
    world, results = World.join(), {}
    for name, case in CASES.items():
        os.environ["RLX_OVERLAP"] = str(int(name == "zero2-overlap"))
        results[name] = result = two_epochs(root, name, world, *case)
        result["resumed"] = finish(root, name, name, result["snapshot"], world, *case)
    alone = (root / "alone.snapshot").read_text()
    finish(root, "alone-untied-float32", "from-alone", alone, world, *CASES["zero3"])
    results["warm"] = warm_up(root, "warm", world)
    results["pairs"] = learn_from_pairs(root, "pairs", world)
    results["terms"] = with_every_term(root, "terms", world)
    results["own"] = [with_own_method(root, "own", world, stage) for stage in (1, 2, 3)]
    results["experts"] = experts_in_bfloat16(root, world)
    results["freed"] = [is_freed(root, world, stage) for stage in (1, 2, 3)]
    results["failures"] = [
        failures(root, world, CASES[name][2]) for name in ("zero1", "zero2-offload", "zero3")
    ]
    (root / f"rank{world.rank}.json").write_text(json.dumps(results))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
