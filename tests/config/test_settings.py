import re
from dataclasses import asdict

import pytest
from harness import launch, refusal
from hypothesis import given, settings
from hypothesis import strategies as st
from needs import ROOT

from rlx.config.compose import compose
from rlx.config.convert import from_values, read_yaml, to_yaml
from rlx.config.identity import default_name, differences, identity
from rlx.config.site import restore_secrets
from rlx.errors import RlxError
from rlx.launchers.preflight import check_settings
from rlx.plan import plan

NEEDS = {
    "dataset=custom": ["dataset.path=mine.csv"],
    "model=causal": ["model.path=mine"],
    "reward=python": ["reward.function=mine.py:score"],
    "environment=python": ["environment.factory=mine.py:Game"],
    "environment=trl": ["environment.factory=mine.py:Game"],
    "environment=tools": ["environment.tools=[python]"],
    "environment=openenv": ["environment.url=http://127.0.0.1:8000"],
    "dataset=reasoning_gym": ["dataset.subset=gcd"],
    "trainer=distill": ["trainer.teacher.path=mine"],
    "trainer=justgrpo": ["decoding.strategy=sequential", "decoding.steps_per_block=4"],
    "reward=process": ["trainer=tracerl_value", "judge.model.path=mine"],
}
CHOICES = sorted(f"{file.parent.name}={file.stem}" for file in ROOT.glob("conf/*/*.yaml"))


@pytest.mark.parametrize("choice", CHOICES)
def test_every_choice_composes_and_plans(choice):
    cfg = compose([choice, *NEEDS.get(choice, [])])
    cfg.check()
    assert plan(cfg).stages[0].name == "prepare"


def test_a_model_chooses_its_trainer_unless_the_user_does():
    assert compose(["model=sdar"]).trainer.name == "tracerl"
    assert compose(["model=qwen"]).trainer.name == "grpo"
    assert compose(["model=sdar", "trainer=grpo"]).trainer.name == "grpo"


def test_the_evaluation_set_is_a_choice_of_its_own():
    cfg = compose(["dataset=gsm8k", "dataset@eval.dataset=math500", "eval.dataset.path=here.jsonl"])
    assert (cfg.dataset.name, cfg.eval.dataset.name, cfg.eval.dataset.path) == (
        "gsm8k",
        "math500",
        "here.jsonl",
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("epoch=3", "no setting epoch. Did you mean epochs?"),
        ("+rollout.task=3", "Did you mean rollout.tasks?"),
        ("hydra.launcher.partition=gpu", "Did you mean launcher.partition?"),
        ("+hydra.launcher.timeout_min=5", "Did you mean launcher.timeout_min?"),
        ("rollout.shards=1000000000", "rollout.shards=1000000000 is more than rlx can run"),
        ("epochs=many", "epochs"),
        ("epochs=-1", "epochs=-1"),
        ("rollout.group_size=1", "rollout.group_size=1"),
        ("rollout.shards=999", "at most rollout.tasks"),
        ("model=sdr", "sdar"),
        ("name=../elsewhere", "a folder name"),
        ("launcher.train.nodes=0", "launcher.train.nodes=0"),
        ("+launcher.additional_parameters.dependency=1", "does not set itself"),
        ("launcher.env.HF_HOME=/cache", "+launcher.env.HF_HOME"),
        ("+eval.variants.hot.temprature=2", "eval.variants.hot"),
        ("+eval.variants.hot.temperature=-1", "eval.variants.hot.temperature"),
        ("launcher.setup=['export HF_TOKEN=hf_abc']", "holds a secret"),
        ("dataset.train_split=train[:5]", "in quotes"),
    ],
)
def test_mistakes_are_named(override, message):
    with pytest.raises(RlxError, match=re.escape(message)) as refused:
        check_settings(compose([override]))
    assert "hf_abc" not in str(refused.value)


@pytest.mark.parametrize(
    ("model", "override"),
    [
        ("dream", "decoding.strategy=sequential"),
        ("llada", "eval.variants.static.strategy=entropy_bounded"),
        ("sdar", "decoding.target=neg_entropy"),
        ("qwen", "trainer.shrink=2"),
        ("qwen", "trainer.post_num=0"),
    ],
)
def test_a_setting_that_the_family_lacks_is_refused(model, override):
    with pytest.raises(RlxError, match=f"^{override.partition('=')[0]}="):
        compose([f"model={model}", override]).check()


@pytest.mark.parametrize(
    "key",
    [
        "epochs",
        "rollout.tasks",
        "rollout.group_size",
        "rollout.turns",
        "decoding.max_new_tokens",
        "model.max_prompt_tokens",
        "eval.samples",
        "eval.variants.long.max_new_tokens",
        "dataset.toy.train_tasks",
        "warm_start.steps",
        "model.tiny.layers",
        "launcher.train.nodes",
        "trainer.mask_times_per_sample",
    ],
)
def test_a_billion_of_anything_is_refused(key):
    values = 10**9
    for part in reversed(key.split(".")):
        values = {part: values}
    with pytest.raises(RlxError, match=f"^{key}=1000000000 is more than"):
        from_values(values).check()


def test_sizes_that_are_absurd_together_are_refused():
    with pytest.raises(RlxError, match="10,000,000 shards"):
        from_values({"epochs": 10_000, "rollout": {"tasks": 1000, "shards": 1000}}).check()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-m", "+hydra.launcher.partition=gpu"], "Did you mean launcher.partition?"),
        (["hydra/launcher=submitit_slurm", "hydra.launcher.qos=high"], "Did you mean launcher.qos?"),
        (["-m", "seed=range(1000000000)"], "1,000,000,000 runs"),
    ],
)
def test_a_launch_is_refused_before_hydra_acts(tmp_path, words, message):
    assert message in refusal(launch(tmp_path / "runs", *words, "launcher.dry_run=true", check=False))
    assert not (tmp_path / "runs").exists()


def test_a_variant_of_a_model_keeps_the_rest_of_its_settings():
    thinking, mmada = compose(["model=trado-8b-thinking"]), compose(["model=mmada-base", "trainer=grpo"])
    assert thinking.model.path == "Gen-Verse/TraDo-8B-Thinking"
    assert (thinking.model.prompt.format, thinking.model.prompt.start_with_think) == ("chatml", True)
    assert list(thinking.eval_decodings()) == ["dynamic"]
    assert (mmada.model.architecture, mmada.trainer.name, mmada.trainer.shrink) == ("mmada", "grpo", 8)


def name_of(*overrides, digests=None):
    cfg = compose(overrides)
    return default_name(cfg, identity(cfg, digests or {}))


def test_only_what_affects_results_makes_another_run():
    free = [
        "epochs=999",
        "launcher=local",
        "launcher.train.nodes=4",
        "tracking.uri=http://x",
        "checkpoint.every=7",
    ]
    assert name_of(*free, "trainer.memory.zero_stage=3", "reward.workers=2") == name_of()
    changes = ["seed=1", "model=trado", "trainer.lr=1e-3", "decoding.top_p=0.5", "reward.shift=1"]
    assert len({name_of(), *map(name_of, changes)}) == 1 + len(changes)


def test_a_local_file_counts_by_its_contents():
    same, other = {"dataset.path": "a" * 64}, {"dataset.path": "b" * 64}
    assert name_of("dataset.path=x.jsonl", digests=same) == name_of("dataset.path=y.jsonl", digests=same)
    assert name_of("dataset.path=x.jsonl", digests=same) != name_of("dataset.path=x.jsonl", digests=other)


def test_identity_lists_only_what_differs_from_the_schema():
    """So a key that a later release adds, at its default, changes no run's name."""
    cfg = from_values({"seed": 3, "epochs": 5, "trainer": {"lr": 0.5}})
    assert identity(cfg, {}) == {"seed": 3, "trainer.lr": 0.5}
    assert differences(identity(cfg, {}), {"trainer.lr": 0.5}) == ["seed: 3 -> 0"]


@settings(max_examples=15)
@given(st.text(alphabet="ab ${}\\'\"#:\né", max_size=20))
def test_saved_text_comes_back_as_typed(tmp_path_factory, text):
    cfg = from_values({"launcher": {"setup": [text]}})
    file = tmp_path_factory.mktemp("saved") / "config.yaml"
    file.write_text(to_yaml(cfg))
    assert from_values(read_yaml(file)).launcher.setup == [text]


def test_secrets_are_not_saved():
    env = {
        "HF_TOKEN": "s3cret",
        "https_proxy": "http://me:s3cret@proxy:3128",
        "TOKENIZERS_PARALLELISM": "false",
    }
    saved = to_yaml(from_values({"tracking": {"uri": "https://me:s3@cret@host/"}, "launcher": {"env": env}}))
    assert "cret" not in saved
    assert "proxy:3128" in saved and "TOKENIZERS_PARALLELISM: 'false'" in saved


def test_the_site_file_lies_between_the_defaults_and_the_command_line(tmp_path, monkeypatch):
    site = tmp_path / "site.yaml"
    site.write_text("launcher:\n  account: lab\n  setup: ['. ${HOME}/env.sh']\n  train: {gpus_per_node: 4}\n")
    monkeypatch.setenv("RLX_SITE", str(site))
    launcher = compose(["launcher.account=mine"]).launcher
    assert (launcher.account, launcher.setup, launcher.train.gpus_per_node) == (
        "mine",
        [". ${HOME}/env.sh"],
        4,
    )
    assert compose(["experiment=smoke"]).launcher.resources("train").gpus == 0
    site.write_text("launcher: {kind: allocation, gres: 'gpu:a100:4', env: {PGPASSWORD: s3cret}}")
    assert [compose(choice).launcher.kind for choice in ([], ["launcher=local"])] == ["allocation", "local"]
    cfg = compose(["model=sdar"])
    assert cfg.launcher.resources("train").gres == "gpu:a100:4"
    assert cfg.launcher.env == {"PGPASSWORD": "***"}
    restore_secrets(cfg)
    assert cfg.launcher.env == {"PGPASSWORD": "s3cret"}
    site.write_text("launcher: {partiton: gpu}")
    with pytest.raises(RlxError, match=r"site\.yaml.*Did you mean launcher\.partition"):
        compose([])


def resources(kind, **launcher):
    found = asdict(from_values({"launcher": launcher}).launcher.resources(kind))
    return {key: value for key, value in found.items() if value}


def test_each_kind_of_stage_has_its_own_resources():
    site = {
        "partition": "gpu",
        "gres": "gpu:a100:4",
        "mem_gb": 64,
        "grade": {"partition": "cpu", "mem_per_cpu": "2G"},
    }
    sample, grade, monitor = (resources(kind, **site) for kind in ("sample", "grade", "monitor"))
    assert (sample["partition"], sample["gres"], sample["tasks_per_node"]) == ("gpu", "gpu:a100:4", 4)
    assert "gpus_per_node" not in sample
    assert (grade["partition"], grade["mem_per_cpu"]) == ("cpu", "2G")
    assert not {"gres", "mem_gb"} & (grade.keys() | monitor.keys())


def test_an_allocation_fits_the_largest_stage():
    stages = {
        "train": {"nodes": 3, "gpus_per_node": 2},
        "sample": {"gpus_per_node": 4},
        "grade": {"mem_gb": 99},
    }
    found = resources("allocation", **stages)
    assert [found[key] for key in ("nodes", "gpus_per_node", "tasks_per_node", "mem_gb")] == [3, 4, 4, 99]
    assert (
        resources("allocation", train={"gpus_per_node": 8}, grade={"cpus_per_task": 48})["cpus_per_task"] == 6
    )
    assert resources("allocation", **stages, allocation={"gpus_per_node": 8})["tasks_per_node"] == 8
