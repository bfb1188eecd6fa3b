"""An episode on an OpenEnv server. One WebSocket holds one of its environments."""

import json
import re
from contextlib import ExitStack, suppress
from typing import Any

import requests
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import ClientConnection, connect

from rlx.environments.config import EnvironmentConfig
from rlx.environments.step import Step
from rlx.errors import RlxError, require


class _Refused(RlxError):
    """The action does not fit the server's schema."""


def action_field(cfg: EnvironmentConfig) -> str | None:
    """The field that takes the reply as it is, or None if the reply must be the whole action as JSON."""
    try:
        response = requests.get(f"{str(cfg.url).rstrip('/')}/schema", timeout=cfg.deadline)
        response.raise_for_status()
        schema = response.json()["action"]
        fields = {name: each for name, each in schema.get("properties", {}).items() if name != "metadata"}
    except (requests.RequestException, KeyError, TypeError) as error:
        raise RlxError(
            f"No OpenEnv server answers at environment.url={cfg.url}: {type(error).__name__}: {error}. "
            "Start it where this machine and the sampling nodes can reach it."
        ) from error
    required = schema.get("required", [])
    if name := cfg.action_field:
        expected = f"the one field that an action needs. Its fields are {', '.join(fields)}"
        require(name in fields and set(required) <= {name}, "environment.action_field", name, expected)
        return name
    return next((name for name in fields if len(fields) == 1 and fields[name].get("type") == "string"), None)


class OpenEnvEnvironment:
    def __init__(self, cfg: EnvironmentConfig, field: str | None) -> None:
        self._cfg, self._field = cfg, field
        self._socket: ClientConnection | None = None
        self._open = ExitStack()

    def reset(self, row: dict[str, Any], seed: int) -> str | None:
        cfg = self._cfg
        if missing := [name for name in cfg.reset_columns if name not in row]:
            raise RlxError(f"environment.reset_columns names {missing[0]}, and the task has {', '.join(row)}")
        address = f"ws{str(cfg.url).removeprefix('http').rstrip('/')}/ws"
        # The pool has the deadline, and a busy server may be slow to answer a ping.
        connection = connect(address, open_timeout=None, ping_interval=None, max_size=64 << 20)
        self._socket = self._open.enter_context(connection)
        columns = {name: row[name] for name in cfg.reset_columns}
        return self._text(self._ask("reset", {"seed": seed, **cfg.options, **columns})) or None

    def step(self, text: str) -> Step:
        reply = text.rpartition("</think>")[2].strip()
        try:
            result = self._ask("step", {self._field: reply} if self._field else _json_object(reply))
        except _Refused as refusal:
            return Step(f"Error: {refusal}", metrics={"invalid_actions": 1})
        reward = 0.0 if result.get("reward") is None else result["reward"]
        return Step(self._text(result), reward, result["done"], metrics={"invalid_actions": 0})

    def close(self) -> None:
        if self._socket:
            # The server hangs up once it has room for the next episode.
            with self._open, suppress(ConnectionClosed):
                self._socket.send(json.dumps({"type": "close"}))
                self._socket.recv()

    def _ask(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        assert self._socket
        # A full server says so and hangs up, before it reads anything.
        with suppress(ConnectionClosed):
            self._socket.send(json.dumps({"type": kind, "data": data}))
        reply = json.loads(self._socket.recv())
        result: dict[str, Any] = reply["data"]
        if reply["type"] != "error":
            return result
        # An observation that the server itself built wrongly has this code too.
        errors = result.get("errors") or []
        if kind == "step" and result.get("code") == "VALIDATION_ERROR" and _are_about(errors, data):
            raise _Refused("; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in errors))
        problem = f"the server answered {result.get('code')}: {result.get('message')} {errors or ''}".strip()
        if result.get("code") == "CAPACITY_REACHED":
            problem += " Raise its max_concurrent_envs, or lower rollout.concurrency, which each rank has"
        raise RlxError(problem)

    def _text(self, result: dict[str, Any]) -> str:
        shown = {name: value for name, value in result["observation"].items() if name != "metadata"}
        if (name := self._cfg.observation_field) and name not in shown:
            raise RlxError(f"environment.observation_field={name} is none of {', '.join(shown)}")
        value = shown[name] if name else next(iter(shown.values()), "") if len(shown) < 2 else shown
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _are_about(errors: list[dict[str, Any]], action: dict[str, Any]) -> bool:
    """Whether each names a field that the action has, or one that it lacks."""
    return bool(errors) and all(
        each.get("input") == action or any(name in action for name in each["loc"][:1]) for each in errors
    )


def _json_object(reply: str) -> dict[str, Any]:
    """From the first brace to the last, so that words or a code fence around it do no harm."""
    if braces := re.search(r"\{.*\}", reply, re.DOTALL):
        with suppress(ValueError, RecursionError):
            return dict(json.loads(braces[0]))
    raise _Refused("the reply must be one JSON object.")
