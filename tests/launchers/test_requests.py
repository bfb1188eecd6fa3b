"""What jobs ask Slurm for, and how their scripts and ranks read what goes wrong. No Slurm is needed."""

import socket
from types import SimpleNamespace

import pytest
from harness import call

from rlx.config.convert import from_values
from rlx.errors import RlxError
from rlx.launchers import placement
from rlx.launchers.sbatch import adopt_sbatch_variables, sbatch_flags
from rlx.launchers.setup import checked
from rlx.stages.devices import why_no_cuda
from rlx.stages.worker import is_lost_peer


def launcher(**settings):
    found = from_values({"launcher": settings}).launcher
    found.check()
    return found


def options(**given):
    return {"additional_parameters": {name.replace("_", "-"): value for name, value in given.items()}}


@pytest.mark.parametrize(
    ("settings", "ranks", "flags"),
    [
        ({"gres": "gres:gpu:4"}, 4, ["--gres=gres:gpu:4"]),
        ({"gres": "gres/gpu:a100:4"}, 4, ["--gres=gres/gpu:a100:4"]),
        ({"gres": "gpu:2080ti"}, 1, ["--gres=gpu:2080ti"]),
        ({"gres": "gpu:a100:1,gpu:v100:2"}, 3, ["--gres=gpu:a100:1,gpu:v100:2"]),
        ({"gres": "gpumem:40g"}, 1, ["--gpus-per-node=1", "--gres=gpumem:40g"]),
        ({"gres": "gpumem:40g", "gpus_per_node": 2}, 2, ["--gpus-per-node=2", "--gres=gpumem:40g"]),
        ({"gres": "gpu:4", "train": {"gres": "scratch:9"}}, 4, ["--gres=gpu:4,scratch:9"]),
        ({"gres": "gpu:4,tmp:9", "train": {"gpus_per_node": 2}}, 2, ["--gpus-per-node=2", "--gres=tmp:9"]),
        ({"gpus_per_node": "a100:4"}, 4, ["--gpus-per-node=a100:4"]),
        ({"gpus_per_node": 0, **options(gpus_per_node="a100:4")}, 4, ["--gpus-per-node=a100:4"]),
        ({"train": {"nodes": 2, **options(gpus="a100:8")}}, 4, ["--gpus=a100:8"]),
        ({**options(gpus=8), "train": {"gpus_per_node": 2}}, 2, ["--gpus-per-node=2"]),
        # Bound to tasks, a rank's GPU would be hidden from its peers.
        ({"gpus_per_task": 1, "tasks_per_node": 4}, 4, ["--gpus-per-node=4"]),
        ({"tasks_per_node": 2, **options(gpus_per_task="a100:1")}, 2, ["--gpus-per-node=a100:2"]),
    ],
)
def test_every_spelling_of_gpus_gives_a_rank_for_each(settings, ranks, flags):
    cfg = launcher(**settings)
    train = cfg.resources("train")
    assert (train.gpus, train.tasks_per_node) == (ranks, ranks)
    assert sorted(flag for flag in sbatch_flags(train) if flag.startswith(("--gpu", "--gres"))) == flags
    assert cfg.resources("allocation").gpus >= ranks
    assert cfg.resources("grade").tasks_per_node == cfg.resources("monitor").tasks_per_node == 1


def test_an_estimate_stands_in_only_where_no_memory_is_asked_for():
    estimates = {"train": 9, "grade": 3, "sample": 5}
    cfg = launcher(estimated_mem_gb=estimates, grade={"mem_per_cpu": "1G"}, sample=options(mem="2G"))
    assert [cfg.resources(kind).mem_gb for kind in (*estimates, "allocation")] == [9, None, None, None]


def test_a_run_keeps_to_one_cluster(monkeypatch):
    for settings in (options(clusters="a,b"), {"train": options(clusters="b")}):
        with pytest.raises(RlxError, match="one cluster"):
            launcher(**settings)
    for given, taken in (("b", "b"), ("a,b", None), ("all", None)):
        monkeypatch.setenv("SLURM_CLUSTERS", given)
        adopt_sbatch_variables(cfg := launcher())
        assert cfg.resources("monitor").cluster == taken


@pytest.mark.parametrize(
    ("lines", "failing"),
    [
        (["true", "module() { false; return 3; }", "module load 'no $pe'"], "status 3: module load 'no $pe'"),
        (["source absent.sh"], "status 1: source absent.sh"),
        (["source untidy.sh", "if false; then", "echo", "fi", "false || true", "[ -e no ] && . no"], None),
    ],
)
def test_a_setup_line_that_fails_stops_the_job(tmp_path, lines, failing):
    (tmp_path / "untidy.sh").write_text("false\ntrue\n")
    (tmp_path / "job").write_text("\n".join([*checked(lines, ["echo", "told:"]), "false", "echo stage"]))
    said = call(["bash", "job"], check=False, cwd=tmp_path).stdout
    assert said == (f"told: This setup line failed with {failing}\n" if failing else "stage\n")


@pytest.mark.parametrize(
    ("cause", "lost"),
    [
        ("RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:4", True),
        ("DistBackendError: NCCL error: remote process exited or there was a network error", True),
        ("RuntimeError: [enforce fail at gloo/transport/tcp/device.cc:84] Unable to find address", False),
        ("DistBackendError: NCCL error, invalid usage. Duplicate GPU detected", False),
        ("DistBackendError: remote process exited. socketStartConnect: Connection refused", False),
        ("ConnectionResetError: [Errno 104] Connection reset by peer", False),
    ],
)
def test_only_a_connection_that_worked_can_be_lost(cause, lost):
    assert is_lost_peer(cause) == lost


def test_gloo_is_given_an_interface_where_the_host_name_is_a_loopback_address(monkeypatch):
    cards = {"lo": "127.0.0.1", "eno1": "10.1.0.5", "ib0": "10.2.0.5"}
    listed = {name: [SimpleNamespace(address=address)] for name, address in cards.items()}
    monkeypatch.setattr(placement.psutil, "net_if_addrs", lambda: listed)
    assert list(placement._own_addresses(["127.0.0.1"])) == ["127.0.0.1"]
    monkeypatch.setattr(placement, "_own_addresses", lambda nodes: iter(["127.0.0.1", "10.2.0.5"]))
    for name, interface in (("127.0.1.1", "ib0"), ("10.1.0.5", None)):
        monkeypatch.setattr(socket, "gethostname", lambda name=name: name)
        assert placement.gloo_interface(["this", "other"]) == interface


def test_a_driver_that_is_too_old_is_named():
    assert "needs driver 580 or later, and this is 550.54" in why_no_cuda("2.13.0", "13.0", "550.54")
    assert "--nv" in why_no_cuda("2.13.0", "12.6", "550.54")
    assert "CPU alone" in why_no_cuda("2.13.0+cpu", None, "550.54")
