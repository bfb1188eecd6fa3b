"""Every file in conf/experiment composes and plans, and holds the values that were published."""

from functools import cache
from operator import attrgetter

import pytest
from needs import ROOT

from rlx.config.compose import compose
from rlx.plan import plan

NAMES = sorted(file.stem for file in ROOT.glob("conf/experiment/*.yaml"))

TRACERL = {
    "trainer.lr": 1e-6,
    "trainer.clip": 0.2,
    "trainer.kl_coef": 0.01,
    "trainer.masking": "trace",
    "trainer.drop_constant_groups": True,
    "trainer.memory.zero_stage": 3,
    "eval.every": 10,
    "eval.samples": 3,
}
MATHS = TRACERL | {
    "dataset.name": "math",
    "eval.dataset.name": "math500",
    "trainer.min_group_accuracy": 0.2,
    "trainer.max_group_accuracy": 0.8,
    "reward.zero_truncated": True,
    "launcher.train.nodes": 4,
}
BLOCKS = {
    "model.path": "JetLM/SDAR-4B-Chat",
    "decoding.max_new_tokens": 2000,
    "decoding.threshold": 0.9,
    "trainer.shrink": 1,
    "trainer.post_num": 0,
}
CANVAS = MATHS | {"epochs": 50, "rollout.tasks": 56, "rollout.group_size": 8, "trainer.shrink": 8}
TRADO = MATHS | BLOCKS | {"epochs": 80, "rollout.tasks": 128, "rollout.group_size": 32}
VALUE = TRADO | {"trainer.value.enabled": True, "trainer.value.lr": 5e-6, "trainer.value.gamma": 1}

CODERS = {
    "model.path": "Qwen/Qwen2.5-Coder-3B",
    "model.prompt.format": "raw",
    "dataset.train_split": "test[33:163]",
    "dataset.eval_split": "test[:32]",
    "reward.name": "code_levels",
    "reward.shift": -4,
    "rollout.group_size": 4,
    "decoding.max_new_tokens": 256,
    "decoding.temperature": 0.6,
    "decoding.top_p": 0.6,
    "trainer.team": True,
    "trainer.lr": 2e-5,
    "trainer.max_grad_norm": 0,
}
MAGRPO = CODERS | {
    "rollout.turns": 2,
    "rollout.stop_above": -0.2,
    "trainer.discount": 1,
    "trainer.clip": None,
}
PAIRS = CODERS | {"trainer.preferences.candidates": 80, "trainer.preferences.pairs_per_task": 16}
ITERATIVE = CODERS | {
    "trainer.preferences.candidates": 20,
    "trainer.preferences.pairs_per_task": 4,
    "trainer.preferences.comparator": "current",
    "trainer.preferences.selection": "comparator_reward",
}
MADPO = {"trainer.method": "dpo", "trainer.preferences.beta": 0.1, "trainer.preferences.reference": False}

D1 = {
    "model.architecture": "llada",
    "dataset.name": "countdown",
    "decoding.max_new_tokens": 256,
    "decoding.steps_per_block": 16,
    "decoding.use_cache": False,
    "trainer.lora.rank": 128,
    "trainer.lr": 3e-6,
    "trainer.max_grad_norm": 0.2,
    "rollout.group_size": 6,
}

PUBLISHED = {
    "d1": D1,
    "diffu_grpo": D1 | {"trainer.passes": 8, "trainer.clip": 0.5, "trainer.reference_kl_coef": 0.04},
    "wd1": D1 | {"trainer.loss": "wd1", "trainer.passes": 12, "rollout.tasks": 8},
    "spg": D1 | {"trainer.loss": "spg", "trainer.passes": 4, "epochs": 1500},
    "espo": D1 | {"trainer.loss": "espo", "trainer.clip": 0, "trainer.reference_kl_coef": 3e-3},
    "gdpo": D1 | {"trainer.loss": "gdpo", "trainer.lr": 3e-7, "trainer.passes": 12},
    "agrpo": {"trainer.masking": "agrpo", "dataset.name": "gsm8k", "decoding.target": "random"},
    "justgrpo": {"trainer.masking": "justgrpo", "decoding.block_size": 1, "epochs": 125},
    "ebpo": {"trainer.loss": "ebpo", "model.architecture": "sdar", "trainer.lr": 5e-7},
    "vrpo": {"trainer.masking": "vrpo", "trainer.preferences.beta": 0.2, "trainer.lr": 5e-7},
    "cispo": {"trainer.loss": "cispo", "trainer.average_over": "tokens", "epochs": 80},
    "distill": {"trainer.loss": "distill", "trainer.drop_constant_groups": False, "epochs": 80},
    "trado": TRADO | {"trainer.value.enabled": False},
    "dream": CANVAS | {"model.architecture": "Dream", "decoding.max_new_tokens": 1600, "trainer.post_num": 0},
    "llada": CANVAS | {"model.architecture": "llada", "decoding.max_new_tokens": 512, "trainer.post_num": 4},
    "trado_code": TRACERL
    | BLOCKS
    | {"dataset.name": "primeintellect", "rollout.tasks": 64, "rollout.group_size": 16}
    | {"reward.partial_credit": True, "reward.zero_truncated": False, "launcher.train.nodes": 1}
    | {"trainer.min_group_accuracy": 0, "trainer.max_group_accuracy": 1},
    "trado_value": VALUE,
    "trado_process": VALUE
    | {"epochs": 100, "rollout.tasks": 32, "rollout.group_size": 16, "trainer.value.gamma": 0.99}
    | {"reward.process.enabled": True, "reward.process.chunk_tokens": 200, "reward.process.verdicts": 3},
    "grpo_two_turns": MAGRPO
    | {"trainer.team": False, "trainer.discount": 0.9, "reward.shift": -2.1, "rollout.stop_above": -0.1}
    | {"decoding.temperature": 0.7, "decoding.top_p": 0.9},
    "magrpo_humaneval": MAGRPO,
    "magrpo_coophumaneval": MAGRPO
    | {"dataset.path": "OpenMLRL/CoopHumanEval", "dataset.train_split": None, "dataset.eval_split": "[:16]"},
    "magrpo_mbpp": MAGRPO
    | {
        "dataset.path": "OpenMLRL/MBPP",
        "dataset.train_split": "test[15:65]",
        "dataset.eval_split": "test[:15]",
    },
    "madpo": PAIRS | MADPO,
    "madpo_iter": ITERATIVE | MADPO,
    "marlhf": PAIRS | {"trainer.method": "rlhf", "trainer.lr": 5e-6, "decoding.top_k": 50},
    "marlhf_iter": ITERATIVE | {"trainer.method": "rlhf", "trainer.preferences.reward_model.passes": 2},
}


@cache
def recipe(name, *overrides):
    cfg = compose([f"experiment={name}", *overrides])
    cfg.check()
    return cfg


@pytest.mark.parametrize("name", NAMES)
def test_a_recipe_plans_to_its_last_evaluation_with_the_published_values(name):
    cfg, wanted = recipe(name), PUBLISHED.get(name, {})
    assert plan(cfg).evaluations[-1].epoch == cfg.epochs
    assert {key: attrgetter(key)(cfg) for key in wanted} == wanted


def test_every_published_set_up_has_a_file_and_a_line_in_the_docs():
    page = (ROOT / "docs/recipes.md").read_text().replace("`experiment=", "`")
    assert [name for name in PUBLISHED if name not in NAMES or f"`{name}`" not in page] == []


@pytest.mark.parametrize(
    ("name", "problems", "passes", "collections"),
    [
        ("grpo_two_turns", 130, 6, 0),
        ("magrpo_humaneval", 130, 6, 0),
        ("magrpo_coophumaneval", 66, 6, 0),
        ("magrpo_mbpp", 50, 6, 0),
        ("madpo", 130, 2, 1),
        ("marlhf", 130, 20, 1),
        ("madpo_iter", 130, 4, 4),
        ("marlhf_iter", 130, 8, 4),
    ],
)
def test_short_epochs_add_up_to_the_published_passes(name, problems, passes, collections):
    cfg = recipe(name)
    assert cfg.epochs * cfg.rollout.tasks == problems * passes
    assert len(plan(cfg).named("pair_grade")) == collections
    if collections:
        assert (cfg.trainer.preferences.tasks or cfg.rollout.tasks) == problems


def test_the_accuracy_table_takes_any_model_and_trains_nothing():
    cfg = recipe("accuracy", "model=dream")
    assert cfg.eval.dataset.name == "math500"
    assert list(cfg.eval.datasets) == ["aime2024", "gsm8k", "livecodebench", "livebench"]
    assert (cfg.variants(), cfg.model.architecture) == (["static", "dynamic"], "Dream")
    assert plan(cfg).named("train") == []
