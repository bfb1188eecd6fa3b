"""MLflow's own web server, on this machine's loopback address."""

import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from http.client import HTTPConnection, HTTPException
from tempfile import TemporaryFile
from typing import NoReturn

from rlx.errors import RlxError, require
from rlx.processes import start_tethered

HOST = "127.0.0.1"
_USUAL_PORT = 5000
_LAST_LINES = 10
_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # Otherwise it starts many workers, for features that rlx does not use.
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
    # Its assistant would run shell commands as us for any local client, and a login node has many users.
    "MLFLOW_ENABLE_ASSISTANT_SANDBOX": "true",
}


def choose_port(asked: int | None) -> int:
    require(asked is None or 0 < asked < 2**16, "--port", asked, "from 1 to 65535")
    for port in [asked] if asked else [_USUAL_PORT, 0]:
        try:
            with socket.create_server((HOST, port)) as probe:
                return int(probe.getsockname()[1])
        except OSError as error:
            reason = os.strerror(error.errno or 0)
    raise RlxError(f"Cannot listen on port {port}: {reason}. Choose another --port, or leave it out.")


def serve(uri: str, port: int, ready: Callable[[], None]) -> NoReturn:
    """Calls `ready` once it answers. All its processes end when we are interrupted, or however we die."""
    command = [sys.executable, "-P", "-m", "mlflow", "server", f"--host={HOST}", f"--port={port}"]
    command += [f"--backend-store-uri={uri}", "--workers=1", "--uvicorn-opts=--log-level warning"]
    with TemporaryFile("w+", errors="replace") as said:
        server, lifeline = start_tethered(command, _DEFAULTS | dict(os.environ), output=said.fileno())
        try:
            while server.poll() is None:
                if _answers(port):
                    ready()
                    server.wait()
                time.sleep(0.2)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()
            os.close(lifeline)
        said.seek(0)
        last = "".join(said.readlines()[-_LAST_LINES:])
    raise RlxError(f"MLflow's server ended with status {server.returncode}. Its last lines:\n{last}")


def _answers(port: int) -> bool:
    connection = HTTPConnection(HOST, port, timeout=5)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except (OSError, HTTPException):
        return False
    finally:
        connection.close()
