"""Guess a number from hints: environment=python environment.factory=examples/environments/guess.py:Guess"""

import random
import re

import rlx


class Guess:
    def __init__(self, highest=9):
        self.highest = highest

    def reset(self, row, seed):
        self.secret = random.Random(seed).randint(1, self.highest)
        return f"Guess my number, from 1 to {self.highest}. Reply with a number alone."

    def step(self, text):
        if not (number := re.search(r"\d{1,9}", text)):
            return rlx.Step(observation="That is no number.", metrics={"malformed": 1})
        if int(number[0]) == self.secret:
            return rlx.Step(reward=1.0, done=True, correct=True)
        hint = "Higher." if int(number[0]) < self.secret else "Lower."
        return rlx.Step(observation=hint, reward=-0.1, metrics={"misses": 1})
