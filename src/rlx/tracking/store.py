"""Finds and opens the MLflow store of a run."""

import logging
import os
import re
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from rlx.config.secrets import HIDDEN, hide
from rlx.errors import RlxError
from rlx.tracking.lease import lease

if TYPE_CHECKING:
    from mlflow import MlflowClient

# The default store and its artifacts, beside the runs.
STORE, ARTIFACTS = "mlflow.db", "mlflow-artifacts"
_SQLITE = "sqlite:///"
_SCHEMES = r"(https?|postgresql|mysql|mssql)(\+\w+)?://.+|sqlite:///.+|databricks(://.+)?"


def choose_uri(setting: str | None) -> str | None:
    """The URI to save with a run. None is the store beside it, wherever it is moved."""
    uri = setting or os.environ.get("MLFLOW_TRACKING_URI") or None
    if uri and not re.fullmatch(_SCHEMES, uri):
        raise RlxError(
            f"{hide(uri)!r} is no tracking URI. Set tracking.uri to a server (https://HOST:PORT) "
            "or a database (sqlite:///FILE)."
        )
    return f"{_SQLITE}{file.expanduser().absolute()}" if uri and (file := sqlite_file(uri)) else uri


def store_uri(saved: str | None, runs_dir: Path) -> str:
    if saved is None:
        return f"{_SQLITE}{runs_dir / STORE}"
    given = os.environ.get("MLFLOW_TRACKING_URI", "")
    # Without the password, MLflow's own variables and credentials file may still get in.
    return given if hide(given) == saved else saved.replace(f"{HIDDEN}@", "")


def sqlite_file(uri: str) -> Path | None:
    return Path(uri.removeprefix(_SQLITE)) if uri.startswith(_SQLITE) else None


def lease_folder(file: Path) -> Path:
    return file.with_name(f".{file.name}.lease")


@cache
def client_class() -> "type[MlflowClient]":
    # A server that is down must cost seconds, not MLflow's several minutes of retries.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow import MlflowClient

    for name in ("mlflow", "alembic", "urllib3"):
        logging.getLogger(name).setLevel(logging.ERROR)
    return MlflowClient


def create_store(uri: str) -> None:
    """Make a missing SQLite store whole or not at all: processes that make one together corrupt it."""
    file = sqlite_file(uri)
    if not file or file.exists():
        return
    client = client_class()
    with lease(lease_folder(file)):
        if not file.exists():
            draft = lease_folder(file) / f"{os.getpid()}-{os.urandom(4).hex()}.db"
            client(f"{_SQLITE}{draft}").search_experiments(max_results=1)
            draft.rename(file)
