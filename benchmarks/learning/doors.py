"""Three rooms of two doors. A sign names the right door, and a wrong one ends the episode."""

import random

import rlx

DOORS = {"a": "1", "b": "2"}
ROOMS = 3


class Doors:
    def __init__(self, signs=True):
        self.signs = signs

    def reset(self, row, seed):
        rng = random.Random(seed)
        self.way = rng.choices(list(DOORS), k=ROOMS)
        # The control's signs are drawn apart from the way.
        self.shown = list(self.way) if self.signs else rng.choices(list(DOORS), k=ROOMS)
        return self.sign()

    def step(self, text):
        if text[:1] != DOORS[self.way.pop(0)]:
            return rlx.Step(done=True)
        if not self.way:
            return rlx.Step(reward=1 / ROOMS, done=True)
        return rlx.Step(self.sign(), reward=1 / ROOMS, role="assistant")

    def sign(self):
        return f">{self.shown.pop(0)}"
