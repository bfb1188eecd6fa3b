"""Finds and opens the MLflow store of a run."""

import logging
import os
import re
import sqlite3
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote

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
    if uri and (file := sqlite_file(uri)):
        return sqlite_uri(file.expanduser().absolute()) + "".join(uri.partition("?")[1:])
    return uri


def store_uri(saved: str | None, runs_dir: Path) -> str:
    if saved is None:
        return sqlite_uri(runs_dir / STORE)
    given = os.environ.get("MLFLOW_TRACKING_URI", "")
    # Without the password, MLflow's own variables and credentials file may still get in.
    return given if hide(given) == saved else saved.replace(f"{HIDDEN}@", "")


def sqlite_uri(file: Path) -> str:
    return _SQLITE + re.sub("[%?#]", lambda match: quote(match[0]), str(file))


def sqlite_file(uri: str) -> Path | None:
    return Path(unquote(uri.removeprefix(_SQLITE).partition("?")[0])) if uri.startswith(_SQLITE) else None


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
            try:
                require_locks(draft)
                client(sqlite_uri(draft)).search_experiments(max_results=1)
                draft.rename(file)
            finally:
                draft.unlink(missing_ok=True)


def require_locks(file: Path) -> None:
    """MLflow would try for minutes, and then say only "disk I/O error"."""
    try:
        with closing(sqlite3.connect(file, timeout=0)) as database:
            database.execute("PRAGMA schema_version")
    except sqlite3.Error as error:
        # A store that is busy or damaged is for MLflow to wait for or to report.
        if error.sqlite_errorname.startswith("SQLITE_IOERR"):
            raise RlxError(
                f"MLflow's SQLite store needs file locks, and this file system gives none ({error}). Set "
                "tracking.uri to a server, or to a file where locks work, such as sqlite:///~/mlflow.db."
            ) from error
