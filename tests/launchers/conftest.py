import os

import pytest
from cluster import own_cluster
from harness import MINIMAL, launch, weights


@pytest.fixture(scope="session")
def plain_cluster():
    if folder := os.environ.get("RLX_TEST_CLUSTER"):
        yield f"{folder}/slurm.conf"
    else:
        with own_cluster() as conf:
            yield conf


@pytest.fixture
def slurm(plain_cluster, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", plain_cluster)


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    from rlx.tracking.store import create_store

    file = tmp_path_factory.mktemp("store") / "mlflow.db"
    create_store(f"sqlite:///{file}")
    return file.read_bytes()


@pytest.fixture
def runs(tmp_path, empty_store):
    """A runs_dir whose MLflow store is made already, which saves each test some seconds."""
    (folder := tmp_path / "runs").mkdir()
    (folder / "mlflow.db").write_bytes(empty_store)
    return folder


@pytest.fixture
def local_weights(runs):
    """The final weights of an undisturbed local run."""

    def run(*overrides):
        launch(runs, *MINIMAL, *overrides, "launcher=local", "name=reference")
        return weights(runs / "reference/final")

    return run
