"""Estimates of memory and disk, and what a launch does with them."""

import os
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
from harness import MINIMAL, launch, refusal, setting
from safetensors import safe_open

from rlx.config.compose import compose
from rlx.config.launcher import Resources
from rlx.estimates.memory import JobShape, estimate_memory, gpu_with_samplers
from rlx.estimates.sizes import model_sizes
from rlx.launchers import capacity, hardware
from rlx.launchers.hardware import GIB, Hardware
from rlx.models.tiny import make_tiny_model

# Its name gives its size.
EIGHT_BILLION = ("model=sdar", "model.path=someone/Model-8B")


def review(offered, *overrides):
    site = SimpleNamespace(nodes=lambda _: offered, obstacles=lambda *_: [])
    cfg = compose([*EIGHT_BILLION, *overrides])
    needs = capacity.estimate(cfg, "slurm", model_sizes(cfg, {}))
    return cfg, {each.subject: each for each in capacity.review_memory(cfg, "slurm", needs, site)}


def test_a_generated_model_is_counted_as_its_files_have_it(tmp_path):
    cfg = compose(["model=sdar", "experiment=smoke", "model.tiny.hidden_size=128", "model.tiny.mlp_size=320"])
    make_tiny_model(cfg.model, tmp_path, seed=0)
    with safe_open(tmp_path / "model.safetensors", "np") as file:
        parameters = sum(file.get_tensor(name).size for name in file.keys())  # noqa: SIM118
    (guessed,) = model_sizes(cfg, {}).values()
    (read,) = model_sizes(compose(["model=sdar", setting("model.path", tmp_path)]), {}).values()
    assert read.parameters == parameters == pytest.approx(guessed.parameters, rel=0.01)
    assert (read.layers, read.width, read.cached) == (2, 128, 128) == (2, guessed.width, guessed.cached)


@pytest.mark.parametrize(("stage", "bytes_each"), [(1, 2 + 4 + 12 / 8), (2, 2 + 16 / 8), (3, 18 / 8)])
def test_what_zero_leaves_on_a_gpu(stage, bytes_each):
    """As in the ZeRO paper, but with gradients in float32."""
    cfg = compose([*EIGHT_BILLION, "launcher.train.gpus_per_node=8", f"trainer.memory.zero_stage={stage}"])
    need = capacity.estimate(cfg, "slurm", model_sizes(cfg, {})).memory["train"].gpu
    assert need.least == pytest.approx(8e9 * bytes_each, rel=0.05)


def test_a_rank_needs_room_for_its_share_of_the_samples_and_for_a_sampler_that_stays():
    cfg = compose([*EIGHT_BILLION, "rollout.tasks=4096"])
    sizes, shapes = model_sizes(cfg, {}), [JobShape(nodes, 1, 1, on_gpu=True) for nodes in (2, 64)]

    def for_samples(shape, **trainer):
        many = replace(cfg, trainer=replace(cfg.trainer, **trainer))
        few = replace(many, rollout=replace(cfg.rollout, tasks=1))
        large, small = (estimate_memory(each, sizes, "train", shape).host.most for each in (many, few))
        return large - small

    assert for_samples(shapes[0]) > 2 * for_samples(shapes[1]) > 0
    # A user's loss may see a whole step.
    assert for_samples(shapes[0], loss="own.py:f") == pytest.approx(for_samples(shapes[1], loss="own.py:f"))
    without = estimate_memory(cfg, sizes, "allocation", shapes[1]).gpu.most
    assert gpu_with_samplers(cfg, sizes, shapes[1]) == pytest.approx(without + 2 * 8e9)


def test_a_model_that_no_gpu_can_train_is_refused_with_what_would_help():
    site, alone = Hardware(host=1000 * GIB, gpu=80 * GIB), "launcher.train.gpus_per_node=1"
    found = review(site, alone)[1]["train job"]
    assert found.certain and "at least 14" in found.text and "trainer.lora.rank" in found.remedy
    for remedy in ("trainer.lora.rank=16", "trainer.memory.offload=true", "launcher.gpu_memory_gb=192"):
        assert not review(site, alone, remedy)[1]
    assert not review(Hardware(), alone)[1]["train job"].certain


def test_memory_is_requested_unless_the_user_or_the_site_has_seen_to_it():
    offload = "trainer.memory.offload=true"
    cfg, _ = review(Hardware(host=1000 * GIB, default_host=4 * GIB), offload)
    assert 16 * 8e9 / GIB < cfg.resources("train").mem_gb <= 1000
    assert cfg.resources("monitor").mem_gb is None
    cfg, _ = review(Hardware(host=1000 * GIB, default_host=900 * GIB), offload)
    assert cfg.resources("train").mem_gb is None
    cfg, found = review(Hardware(host=1000 * GIB), offload, "launcher.train.mem_gb=20")
    assert cfg.resources("train").mem_gb == 20
    assert found["train job"].certain and "launcher.train.mem_gb" in found["train job"].remedy


def test_the_disk_must_hold_the_whole_sweep(tmp_path, monkeypatch):
    cfg = compose(EIGHT_BILLION)
    need = capacity.estimate(cfg, "slurm", model_sizes(cfg, {})).disk
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2 * need.checkpoints))
    runs = [(tmp_path / str(seed), need) for seed in range(6)]
    assert not list(capacity.review_disk(runs[:1]))
    (found,) = capacity.review_disk(runs)
    assert found.certain and found.subject == "sweep" and "checkpoint.keep" in found.remedy
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_files=10**6, f_favail=100))
    (found,) = capacity.review_disk(runs[:1])
    assert found.certain and "100 inodes" in found.text


def test_a_launch_refuses_and_a_dry_run_warns(tmp_path):
    huge = [f"model.tiny.{each}" for each in ("hidden_size=16384", "mlp_size=65536", "layers=128")]
    said = refusal(launch(tmp_path, *MINIMAL, "launcher=local", *huge, check=False))
    assert "needs at least" in said and "launcher.refuse_unfit=false" in said
    assert not list(tmp_path.glob("*/run.json"))
    dry = launch(tmp_path, *MINIMAL, "launcher=local", *huge, "launcher.dry_run=true")
    assert "Memory on each node" in dry.stdout and "Warning: The run needs at least" in dry.stderr


def test_a_job_that_can_never_start_is_not_queued(slurm, tmp_path):
    said = refusal(launch(tmp_path, *MINIMAL, "launcher=slurm", "launcher.train.nodes=50", check=False))
    assert "The train job can never start" in said and "launcher.train.nodes" in said
    assert not list(tmp_path.glob("*/run.json"))


@pytest.mark.parametrize(
    ("asked", "gib"),
    [
        ({"gres": "gpu:a100:4"}, 80),
        ({"gres": "gpu:a100_40gb:4"}, 40),
        ({"gres": "gpu:a100_3g.20gb:1"}, 20),
        ({"constraint": "v100|h200"}, 141),
        ({"gres": "gpu:4"}, None),
    ],
)
def test_the_memory_of_a_typed_gpu(asked, gib):
    assert hardware.requested_gpu(Resources(**asked)) == (gib and gib * GIB)


@pytest.mark.parametrize(
    ("asked", "gib"),
    [({}, 4), ({"partition": "big"}, 1024), ({"additional_parameters": {"partition": "big"}}, 1024)],
)
def test_memory_is_that_of_the_partition_however_it_is_named(monkeypatch, asked, gib):
    listed = "small*|4096|(null)\nbig|1048576|(null)"
    monkeypatch.setattr(hardware.slurm, "call", lambda command, *_: listed if command == "sinfo" else "")
    assert hardware.partition_nodes(Resources(**asked)).host == gib * GIB
