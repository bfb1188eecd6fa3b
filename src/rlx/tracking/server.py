"""MLflow's own web server, on this machine's loopback address."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPConnection, HTTPException

from rlx.errors import RlxError, require
from rlx.processes import start_tethered

HOST = "127.0.0.1"
_USUAL_PORT = 5000
_PATIENCE_S = 300
_QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    # Otherwise it starts a dozen workers for features that rlx does not use.
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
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


@contextmanager
def serving(uri: str, port: int) -> Iterator[subprocess.Popen[bytes]]:
    """Yields once it answers. All its processes end with the block, or with us however we die."""
    command = [
        sys.executable,
        "-P",
        "-m",
        "mlflow",
        "server",
        f"--host={HOST}",
        f"--port={port}",
        "--workers=1",
    ]
    command += [f"--backend-store-uri={uri}", "--uvicorn-opts=--log-level error"]
    server, lifeline = start_tethered(command, _QUIET | dict(os.environ))
    try:
        deadline = time.monotonic() + _PATIENCE_S
        while not _answers(port):
            if server.poll() is not None or time.monotonic() > deadline:
                raise RlxError("MLflow's server did not start. Anything that it said is above.")
            time.sleep(0.2)
        yield server
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
        os.close(lifeline)


def _answers(port: int) -> bool:
    connection = HTTPConnection(HOST, port, timeout=5)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except (OSError, HTTPException):
        return False
    finally:
        connection.close()
