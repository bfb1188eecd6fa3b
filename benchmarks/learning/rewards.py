"""Rewards that make team tasks of the toy dataset."""


def both_halves(prompt, completion, prompt_ids, completion_ids, team, low, high, **row):
    """Each agent writes a half of the sorted digits. One right half earns nothing."""
    return float([member["completion"] for member in team] == [low, high])


def make_nine(prompt, completion, prompt_ids, completion_ids, team, **row):
    """Each agent writes one digit, and they must add up to nine. No digit is right by itself."""
    digits = [member["completion"] for member in team]
    return float(digits in [[str(digit), str(9 - digit)] for digit in range(10)])
