"""MLflow's own web app on this machine's loopback address, for those who have the token."""

import os
import socket
import warnings
from hmac import compare_digest
from pathlib import Path

import uvicorn
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from rlx.errors import RlxError, require

HOST = "127.0.0.1"
_USUAL_PORT = 5000
_DEFAULTS = {
    # Otherwise it starts many workers, for features that rlx does not use.
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
    # Its assistant would run shell commands as us.
    "MLFLOW_ENABLE_ASSISTANT_SANDBOX": "true",
}


def listen(asked: int | None) -> socket.socket:
    require(asked is None or 0 < asked < 2**16, "--port", asked, "from 1 to 65535")
    for port in [asked] if asked else [_USUAL_PORT, 0]:
        try:
            return socket.create_server((HOST, port))
        except OSError as error:
            reason = os.strerror(error.errno or 0)
    raise RlxError(f"Cannot listen on port {port}: {reason}. Choose another --port, or leave it out.")


def mlflow_app(uri: str, artifacts: Path) -> ASGIApp:
    os.environ.update(_DEFAULTS | dict(os.environ))
    # A matter between MLflow and Starlette.
    warnings.filterwarnings("ignore", "starlette.middleware.wsgi is deprecated")
    from mlflow.server.fastapi_app import app
    from mlflow.server.handlers import initialize_backend_stores

    initialize_backend_stores(uri, uri, artifacts.as_uri())
    return app


def guarded(app: ASGIApp, token: str, port: int) -> ASGIApp:
    """Every user of a login node can reach its loopback address.

    A browser brings the token in its first address, and afterwards in a cookie. A script sends it as
    MLFLOW_TRACKING_TOKEN.
    """
    # A browser keeps one set of cookies for all ports.
    cookie = f"rlx-ui-{port}"

    def is_token(given: str | None) -> bool:
        return compare_digest((given or "").encode(), token.encode())

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        request, answer = HTTPConnection(scope), app
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
        if is_token(request.query_params.get("token")):
            answer = redirect = RedirectResponse("/", 303)
            redirect.set_cookie(cookie, token, httponly=True, samesite="lax")
        elif not (is_token(request.cookies.get(cookie)) or is_token(bearer)):
            answer = PlainTextResponse("Open the address that `rlx ui` printed, with its token.\n", 401)
        await answer(scope, receive, send)

    return guard


def serve(app: ASGIApp, listener: socket.socket) -> None:
    """Until we are interrupted."""
    # Without its lifespan, MLflow leaves alone what other servers have started on this machine.
    config = uvicorn.Config(app, lifespan="off", ws="none", log_level="warning", timeout_graceful_shutdown=2)
    uvicorn.Server(config).run([listener])
