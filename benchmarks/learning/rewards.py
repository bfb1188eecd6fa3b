"""Rewards that make a team task and a two-turn task of the toy dataset."""

import hashlib


def both_halves(prompt, completion, prompt_ids, completion_ids, team, low, high, **row):
    """Each agent writes a half of the sorted digits. One right half earns nothing."""
    return float([member["completion"] for member in team] == [low, high])


def hidden_coin(prompt, completion, prompt_ids, completion_ids, question, **row):
    """A digit below 5 is right for half of the tasks, and any other for the rest. Only a hash says which."""
    wanted = "01234" if hashlib.sha256(question.encode()).digest()[0] % 2 else "56789"
    return float(len(completion) == 1 and completion in wanted)


def make_nine(prompt, completion, prompt_ids, completion_ids, team, **row):
    """Each agent writes one digit, and they must add up to nine. No digit is right by itself."""
    digits = [member["completion"] for member in team]
    return float(digits in [[str(digit), str(9 - digit)] for digit in range(10)])
