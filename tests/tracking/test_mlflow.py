import os
import re
import shutil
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
import requests
from fabricate import IDLE, TEXTS, advance, new_launch
from harness import RLX, processes_in, rlx, tracked, until

from rlx.launchers.supervisor import free_port
from rlx.runs.checkpoints import rewind
from rlx.runs.directory import Run
from rlx.runs.launch import Launch, Outcome
from rlx.runs.publish import write_json
from rlx.tracking import lease as leases
from rlx.tracking.store import choose_uri, client_class, sqlite_file, sqlite_uri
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


def test_the_store_follows_a_run_through_failure_lost_epochs_and_its_own_loss(tmp_path, monkeypatch):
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
            address, token = f"http://127.0.0.1:{port}", re.search(r"token=([\w-]+)", said[0])[1]
            create, body = f"{address}/api/2.0/mlflow/experiments/create", {"name": "new"}
            for wrong in ({}, {"params": {"token": "é"}}, {"cookies": {f"rlx-ui-{port}": token[:-1]}}):
                assert requests.post(create, json=body, **wrong).status_code == 401
            with requests.Session() as browser:
                assert "<html" in browser.get(said[0].split()[1]).text
                assert browser.post(create, json=body).ok
            monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", token)
            record, history = tracked(address)["run"]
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


def test_copies_moves_and_a_deleted_experiment_in_a_folder_with_signs_of_a_uri(tmp_path):
    folder = tmp_path / "why? 50%25 #1"
    uri = sqlite_uri(folder / "mlflow.db")

    def update(path):
        assert Tracker(Launch(Run.open(path), 1)).flush() is None
        return {name: record for name, (record, _) in tracked(uri).items()}

    launch = new_launch(folder / "first", label="seed=1", epochs=1, tracking={"uri": uri})
    advance(launch, 1)
    write_json(launch.window_file(1), {"prepare": "7"})
    original = update(folder / "first")["first"].info.run_id
    assert (folder / "mlflow-artifacts" / original / "artifacts/config.yaml").exists()

    # Only the store knows where the original has gone.
    shutil.copytree(folder / "first", folder / "copy")
    (tmp_path / "far").mkdir()
    moved = (folder / "first").rename(tmp_path / "far/moved")
    assert update(moved)["moved"].info.run_id == original
    found = update(folder / "copy")
    assert found["moved"].info.run_id == original != found["copy"].info.run_id
    assert found["copy"].data.tags["rlx.copied_from"] == str(moved)
    assert found["copy"].info.run_name == "copy" and "rlx.slurm_jobs" not in found["copy"].data.tags

    client_class()(uri).delete_experiment(found["copy"].info.experiment_id)
    assert set(update(moved)) == {"moved"}
    assert {path.name for path in tmp_path.iterdir()} == {folder.name, "far"}


def test_a_stores_own_options_are_no_part_of_its_file(tmp_path, monkeypatch):
    (folder := tmp_path / "a?b").mkdir()
    monkeypatch.chdir(folder)
    uri = choose_uri("sqlite:///store.db?timeout=9")
    assert sqlite_file(uri) == folder / "store.db" and uri.endswith("/a%3Fb/store.db?timeout=9")


NO_LOCKS = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
int fcntl64(int file, int command, void *argument) {
    /* F_GETLK, F_SETLK and F_SETLKW */
    if (command >= 5 && command <= 7) { errno = ENOSYS; return -1; }
    return ((int (*)(int, int, void *)) dlsym(RTLD_NEXT, "fcntl64"))(file, command, argument);
}
int fcntl(int file, int command, void *argument) { return fcntl64(file, command, argument); }
"""


def test_a_file_system_without_locks_is_named_with_the_remedy(tmp_path):
    library = tmp_path / "no_locks.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=NO_LOCKS, text=True, check=True
    )
    program = "import sys; from rlx.tracking.store import create_store; create_store(sys.argv[1])"
    command = [sys.executable, "-c", program, sqlite_uri(tmp_path / "mlflow.db")]
    env = os.environ | {"LD_PRELOAD": str(library)}
    said = subprocess.run(command, env=env, capture_output=True, text=True, check=False).stderr
    assert "RlxError: MLflow's SQLite store needs file locks" in said and "tracking.uri" in said
    assert not list(tmp_path.rglob("*.db"))


def test_a_metric_name_that_mlflow_refuses_holds_up_no_other(tmp_path):
    launch = new_launch(tmp_path / "run", epochs=1)
    advance(launch, 1, measured={"train/components/pass@1": 0.5, "train/components/../a//": 1})
    assert Tracker(launch).flush() is None
    history = tracked(tmp_path)["run"][1]
    assert history["train/components/pass_1"] == [(1, 0.5)] and history["train/loss"] == [(1, 1)]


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
