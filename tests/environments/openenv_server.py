"""A real OpenEnv server on loopback, with three games. It runs in OpenEnv's own virtual environment."""

import socket
import sys

import uvicorn
from fastapi import FastAPI
from openenv.core.env_server.http_server import create_app
from openenv.core.env_server.interfaces import Environment
from openenv.core.env_server.types import Action, Observation, State


class Say(Action):
    message: str


class Move(Action):
    steps: int


class Heard(Observation):
    text: str


class Game(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, turns=2, level="none"):
        self.left = turns
        return Heard(text=f"Level {level}, seed {seed}.")

    def step(self, action):
        self.left -= 1
        said = getattr(action, "message", None)
        if said == "crash":
            raise OSError("the disk is full")
        if said == "misbuild":
            return Heard(text=None)
        reward = action.steps if said is None else len(said.encode()) or None
        return Heard(text=f"{self.left} left", reward=reward, done=not self.left)


app = FastAPI()
for path, action, room in (("/say", Say, 8), ("/move", Move, 8), ("/small", Say, 1)):
    app.mount(path, create_app(Game, action, Heard, max_concurrent_envs=room))
uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([socket.socket(fileno=int(sys.argv[1]))])
