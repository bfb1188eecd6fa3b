import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from subprocess import PIPE

import pytest
from fabricate import IDLE, TEXTS, advance, new_launch
from harness import RLX, processes_in, rlx, tracked, until

from rlx.launchers.supervisor import free_port
from rlx.runs.checkpoints import rewind
from rlx.runs.directory import Run
from rlx.runs.launch import Launch, Outcome
from rlx.runs.publish import write_json
from rlx.tracking import lease as leases
from rlx.tracking.store import client_class
from rlx.tracking.tracker import Tracker, tracking_problem


def expected(epochs):
    return {
        "train/loss": [(epoch, 1 / epoch) for epoch in range(1, epochs + 1)],
        "eval/greedy/accuracy": [(epoch, 0.5) for epoch in range(epochs + 1)],
        "eval/greedy/samples": [(epoch, 20) for epoch in range(epochs + 1)],
    } | {key: [(epoch, 0) for epoch in range(1, epochs + 1)] for key in IDLE}


def track_epoch_by_epoch(path):
    launch = Launch(Run(path), 1)
    for epoch in range(4):
        advance(launch, epoch)
        assert Tracker(launch).flush() is None


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_sixteen_runs_share_a_store_that_does_not_exist_yet(tmp_path):
    paths = [new_launch(tmp_path / f"run-{index}", epochs=3, seed=index).run.path for index in range(16)]
    # Imported once, and inherited by the sixteen processes.
    client_class()
    with ProcessPoolExecutor(16, get_context("fork")) as pool:
        list(pool.map(track_epoch_by_epoch, paths))
    runs = tracked(tmp_path)
    assert {name: history for name, (_, history) in runs.items()} == {
        path.name: expected(3) for path in paths
    }
    assert len({record.info.experiment_id for record, _ in runs.values()}) == 1
    assert runs["run-7"][0].data.params["seed"] == "7"


def test_the_store_follows_a_run_through_failure_lost_epochs_and_its_own_loss(tmp_path):
    first = new_launch(tmp_path / "run", epochs=3)
    advance(first, 3, states={1}, loss=5.0)
    first.decide(Outcome("failed", "a reason"))
    Tracker(first).flush()
    record, _ = tracked(tmp_path)["run"]
    assert (record.info.status, record.data.tags["rlx.cause"]) == ("FAILED", "failed: a reason")

    first.cfg.epochs = 4
    second = Launch.claim(first.run, first, first.cfg, launcher="local")
    rewind(second.run, second.graph)
    Tracker(second).flush()
    record, _ = tracked(tmp_path)["run"]
    assert (record.info.status, record.data.tags["now.epochs"]) == ("RUNNING", "4")
    assert "rlx.cause" not in record.data.tags

    # On a GPU, epochs that are trained again give other values.
    advance(second, 4)
    second.decide(Outcome("completed"))
    Tracker(second).flush()
    true = expected(4) | {"train/loss": [(1, 5.0), *expected(4)["train/loss"][1:]]}
    assert tracked(tmp_path)["run"][1] == true

    (moved := tmp_path / "moved").mkdir()
    second.run.path.rename(moved / "run")
    with subprocess.Popen(
        [RLX, "ui", moved, f"--port={(port := free_port())}"], stdout=PIPE, text=True
    ) as ui:
        try:
            said = [ui.stdout.readline() for _ in range(4)]
            assert f"http://127.0.0.1:{port}/" in said[0] and f"ssh -N -L {port}:127.0.0.1:{port} " in said[2]
            record, history = tracked(f"http://127.0.0.1:{port}")["run"]
            assert len(processes_in(moved)) > 1
        finally:
            ui.send_signal(signal.SIGINT)
    assert (record.info.status, history) == ("FINISHED", true)
    assert record.info.end_time == int(1000 * Launch(Run(moved / "run"), 2).ended)
    assert ui.returncode == 0
    until(lambda: not processes_in(moved), "the server's processes to end", patience=10)


def test_a_run_is_named_for_its_place_in_the_sweep_and_carries_its_jobs_settings_and_samples(tmp_path):
    secrets = {"env": {"HF_TOKEN": "hunter2"}}
    launch = new_launch(tmp_path / "run", label="model=sdar trainer.lr=0.1", epochs=1, launcher=secrets)
    write_json(launch.window_file(1), {"prepare": "7", "a": "8_0", "b": "8_1", "c": "9", "d": "12"})
    for epoch in (0, 1):
        advance(launch, epoch)
        assert Tracker(launch).flush() is None
    record, _ = tracked(tmp_path)["run"]
    assert (record.info.run_name, record.data.tags["rlx.slurm_jobs"]) == ("sdar lr=0.1", "7-9,12")
    assert record.data.tags.get("rlx.commit") == launch.record["code"]["commit"]
    artifacts = tmp_path / "mlflow-artifacts" / record.info.run_id / "artifacts"
    assert (artifacts / "config.yaml").read_text() == (launch.run.path / "config.yaml").read_text()
    table = client_class()(f"sqlite:///{tmp_path}/mlflow.db").load_table(
        record.info.experiment_id, "samples.json", [record.info.run_id]
    )
    assert set(zip(table.purpose, table.epoch, strict=True)) == {("eval", 0), ("eval", 1), ("train", 1)}
    assert {TEXTS[0], TEXTS[2]} <= set(table.completion)
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]


def test_ui_refuses_a_taken_port_and_explains_a_damaged_store(tmp_path, cli):
    new_launch(tmp_path / "run")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another --port" in cli.refusal("ui", tmp_path, "--port", taken.getsockname()[1])
    (tmp_path / "mlflow.db").write_text("not a database" * 100)
    assert "delete it: this command rebuilds it" in cli.refusal("ui", tmp_path)


def test_a_server_that_was_down_catches_up_without_duplicates(tmp_path, cli):
    uri = f"http://127.0.0.1:{(port := free_port())}"
    launch = new_launch(tmp_path / "run", epochs=3, tracking={"uri": uri})
    advance(launch, 2)
    assert "127.0.0.1" in Tracker(launch).flush()
    assert "MLflow is behind" in rlx("status", launch.run.path).stdout

    store = [f"--backend-store-uri=sqlite:///{tmp_path}/server.db", "--workers=1"]
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}", *store]
    env = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    server = subprocess.Popen(command, cwd=tmp_path, env=env, start_new_session=True)
    try:
        until(lambda: Tracker(launch).flush() is None, "the server", patience=300)
        advance(launch, 3)
        for _ in range(2):
            assert cli("ui", tmp_path) == f"Up to date: {uri}\n"
        assert tracked(uri)["run"][1] == expected(3)
        assert tracking_problem(launch.run) is None
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_a_server_that_never_answers_is_left_behind(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        launch = new_launch(tmp_path / "run", tracking={"uri": f"http://127.0.0.1:{silent.getsockname()[1]}"})
        assert Tracker(launch).flush(patience=1) == "the last update did not finish"


def test_a_lease_has_one_holder_at_a_time(tmp_path):
    inside, most = [], []

    def hold():
        for _ in range(5):
            with leases.lease(tmp_path):
                inside.append(1)
                time.sleep(0.01)
                most.append(len(inside))
                inside.pop()

    threads = [threading.Thread(target=hold) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert most == [1] * 30


def test_the_lease_of_a_silent_holder_on_another_node_expires(tmp_path):
    (holder := tmp_path / "7").mkdir()
    (holder / "owner.json").write_text('{"host": "elsewhere", "namespace": "x", "pid": 1, "started": "1"}')
    assert leases._try_to_take(tmp_path) is None
    os.utime(holder, (0, time.time() - leases.EXPIRY_S - 1))
    assert leases._try_to_take(tmp_path) == tmp_path / "8"
