"""Real DeepSpeed on three gloo ranks, started once for all cases. Three divides few of the tensors' sizes."""

import json
import os
import pickle
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest
import torch
from models.specimens import as_published, causal_model, lively_model, read_files, read_weights
from needs import ROOT
from training import ranks
from training.epochs import graded, read_state
from training.pairings import learn_from_pairs

from rlx.world import World

# In one worker, so that the ranks start only once.
pytestmark = pytest.mark.xdist_group("zero")
each_case = pytest.mark.parametrize("name", ranks.CASES)


def run_ranks(root, count, environment):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    shared |= {"PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT / "tests")]), **environment}
    with (root / "out").open("w") as out, (root / "err").open("w") as err, ThreadPoolExecutor(count) as pool:
        children = [
            subprocess.Popen(
                [sys.executable, "-m", "training.ranks", root],
                env=os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdout=out,
                stderr=err,
            )
            for rank in range(count)
        ]
        try:
            for ended in as_completed([pool.submit(child.wait) for child in children], timeout=900):
                assert ended.result() == 0, (root / "err").read_text()[-6000:]
        finally:
            for child in children:
                child.kill()
    return [json.loads((root / f"rank{rank}.json").read_text()) for rank in range(count)]


@pytest.fixture(scope="module", params=["gloo", "nccl"])
def run(request, tmp_path_factory):
    """The folder that everything was saved in, each rank's results, and those of a lone process."""
    if request.param == "nccl" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    root = tmp_path_factory.mktemp("zero")
    for model in ("untied", "tied", *ranks.RECIPES):
        if model == "mistral":
            folder = causal_model(root / model, model, {"sliding_window": 4, "num_hidden_layers": 1})
        else:
            architecture = model if model in ranks.RECIPES else "sdar"
            folder = lively_model(root / model, architecture, tied=model in ("tied", "qwen2"), layers=1)
        if model == "llada2_moe":
            as_published(folder)
        epochs = [graded(folder), graded(folder, [[0, 1]], seed=1), graded(folder, [[1, 1]], seed=2)]
        (root / f"{model}.pickle").write_bytes(pickle.dumps(epochs))
    alone = {
        (model, dtype): ranks.two_epochs(root, f"alone-{model}-{dtype}", World(), model, dtype, {})
        for model, dtype in {case[:2] for case in ranks.CASES.values()}
    }
    (root / "alone.snapshot").write_text(alone["untied", "float32"]["snapshot"])
    (root / "blocked/config.json").mkdir(parents=True)
    if request.param == "nccl":
        return root, run_ranks(root, min(3, torch.cuda.device_count()), {}), alone
    return root, run_ranks(root, 3, {"CUDA_VISIBLE_DEVICES": ""}), alone


def assert_same_training(actual, expected):
    torch.testing.assert_close(
        read_weights(actual / "weights"), read_weights(expected / "weights"), atol=2e-6, rtol=0
    )
    torch.testing.assert_close(
        read_state(actual / "state"), read_state(expected / "state"), atol=1e-6, rtol=1e-4
    )


@each_case
def test_ranks_agree_with_one_process(run, name):
    root, results, alone = run
    model, dtype, _ = ranks.CASES[name]
    expected = root / f"alone-{model}-{dtype}"
    if dtype == "float32":
        assert_same_training(root / name / "end", expected / "end")
    else:
        ours, theirs = (read_state(folder / "warned/state") for folder in (root / name, expected))
        assert ours.keys() == theirs.keys()
        # An adapter that began at zero is only Adam's first step, which magnifies rounding.
        for key in (key for key in ours if not ("lora_B" in key[0] and key[1] == "master")):
            assert (ours[key] - theirs[key]).norm() <= 0.05 * theirs[key].norm(), key
    # Rounding to bfloat16 alone moves this model's log-probabilities by about 0.014.
    tolerance = {"rel": 1e-4, "abs": 1e-5} if dtype == "float32" else {"rel": 0.05, "abs": 0.015}
    for metrics, wanted in zip(results[0][name]["metrics"], alone[model, dtype]["metrics"], strict=True):
        assert metrics.keys() == wanted.keys()
        for key, value in wanted.items():
            # A prompt is counted once in each pass that holds it, and ranks split the passes otherwise.
            allowed = {"rel": 0.1} if key.startswith("experts/") else tolerance
            assert metrics[key] == pytest.approx(value, **allowed), key
    recipe = ranks.RECIPE | ranks.RECIPES.get(model, {})
    assert results[0][name]["metrics"][0]["grad_norm"] > recipe["max_grad_norm"]


@each_case
def test_an_epoch_resumes_bit_for_bit(run, name, request):
    if "nccl" in request.node.name:
        pytest.skip("GPU kernels do not promise the same bits")
    root, results, _ = run
    for part in ("weights", "state"):
        assert read_files(root / name / "resumed" / part) == read_files(root / name / "end" / part)
    assert results[0][name]["resumed"] == results[0][name]["metrics"][0]


def test_a_half_done_epoch_moves_between_rank_counts(run):
    root, results, _ = run
    ranks.finish(root, "zero3", "to-alone", results[0]["zero3"]["snapshot"], World(), "untied", "float32", {})
    for name in ("from-alone", "to-alone"):
        assert_same_training(root / name / "resumed", root / "alone-untied-float32/end")


def test_all_ranks_report_alike_and_update_their_samplers(run):
    root, results, _ = run
    assert all(result == results[0] for result in results)
    assert all(results[0][name]["copied"] for name in ranks.CASES)
    assert (root / "out").read_text() == ""


def test_warm_start_agrees_with_one_process(run):
    root, results, _ = run
    assert results[0]["warm"] == pytest.approx(ranks.warm_up(root, "warm-alone", World()), rel=1e-5)
    torch.testing.assert_close(
        read_weights(root / "warm"), read_weights(root / "warm-alone"), atol=2e-6, rtol=0
    )


def test_a_team_and_its_reward_model_agree_with_one_process(run):
    root, results, _ = run
    for found, wanted in zip(
        results[0]["pairs"], learn_from_pairs(root, "pairs-alone", World()), strict=True
    ):
        assert found == pytest.approx(wanted, rel=1e-4, abs=1e-5)
    for model in "012":
        assert_same_training(root / "pairs" / model, root / "pairs-alone" / model)


def test_a_value_model_and_frozen_models_agree_with_one_process(run):
    root, results, _ = run
    alone = ranks.with_every_term(root, "terms-alone", World())
    assert results[0]["terms"] == pytest.approx(alone, rel=1e-4, abs=1e-5)
    assert alone["reference_kl"] > 0 != alone["value/mean"]
    for model in ("policy", "value"):
        assert_same_training(root / "terms" / model, root / "terms-alone" / model)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_users_pooled_loss_agrees_with_one_process(run, stage):
    root, results, _ = run
    alone = ranks.with_own_method(root, "own-alone", World(), stage)
    assert results[0]["own"][stage - 1] == pytest.approx(alone, rel=1e-4, abs=1e-5)
    assert_same_training(root / f"own{stage}", root / f"own-alone{stage}")


def test_zero3_reads_a_parameter_at_a_time_and_keeps_only_the_routers_bias_in_float32(run):
    root, results, _ = run
    assert results[0]["experts"] == [1, "torch.bfloat16", "torch.float32"]
    name = "model.layers.0.mlp.gate.expert_bias"
    saved, published = (read_weights(root / folder)[name] for folder in ("experts/weights", "llada2_moe"))
    torch.testing.assert_close(saved, published.float(), atol=0, rtol=0)


def test_a_failure_on_one_rank_is_raised_on_all(run):
    for result in run[1]:
        for errors in result["failures"]:
            assert "non-finite gradient" in errors["gradient"]
            assert "Cannot write" in errors["write"]


def test_a_closed_trainer_gives_its_memory_back_at_every_stage(run):
    assert [result["freed"] for result in run[1]] == [[True] * 3] * 3
