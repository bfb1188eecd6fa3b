"""Environments for the tests, loaded as a user's file is."""

import asyncio
import os
import random
import time
from pathlib import Path

import rlx


class Echo:
    """Pays for a reply's length, and answers with texts of uneven length."""

    def __init__(self, turns=3, role="user", says=None, delay=0.0):
        self.left, self.role, self.says, self.delay = turns, role, says, delay

    def reset(self, row, seed):
        self.row = row
        return row.get("opening", f"Game {seed % 1000}.")

    def step(self, text):
        time.sleep(self.delay * random.SystemRandom().random())
        self.left -= 1
        observation = self.says or "ha" * (sum(map(ord, text)) % 5) + "!"
        reward = sum(map(ord, text)) % 7 / 10
        return rlx.Step(observation, reward, done=not self.left, metrics={"steps": 1}, role=self.role)


class Faulty(Echo):
    """Does in its second step what the row's `fault` says."""

    def reset(self, row, seed):
        if row["fault"] == "reset":
            raise KeyError("no such level")
        return super().reset(row, seed)

    def step(self, text):
        match self.row["fault"] if self.left == 2 else None:
            case "raise":
                raise ValueError("the server is down")
            case "hang":
                while True:
                    pass
            case "die":
                os._exit(3)
            case "nan":
                return rlx.Step(reward=float("nan"))
            case "tuple":
                return "No.", 0.0, False
        return super().step(text)

    def close(self):
        if "closed" in self.row:
            Path(self.row["closed"]).touch()


class Relay(Echo):
    """A row that `waits` cannot take a step until another's episode is over."""

    async def step(self, text):
        while self.row["waits"] and not Path(self.row["flag"]).exists():
            await asyncio.sleep(0.01)
        return super().step(text)

    async def close(self):
        Path(self.row["flag"]).touch()


class Dice(Echo):
    def reset(self, row, seed):
        return f"You rolled {random.random()}."


class LateDice(Echo):
    def reset(self, row, seed):
        import numpy as np

        return f"You rolled {np.random.random()}."


class Held(Echo):
    """Stays in its second step for as long as the file `hold` exists."""

    def __init__(self, hold):
        super().__init__()
        self.hold = Path(hold)

    def step(self, text):
        while self.left == 2 and self.hold.exists():
            self.hold.with_name("held").touch()
            time.sleep(0.1)
        return super().step(text)
