"""Rewards that make team tasks of the toy dataset."""


def both_halves(prompt, completion, prompt_ids, completion_ids, team, low, high, **row):
    """Each agent writes a half of the sorted digits. One right half earns nothing."""
    return float([member["completion"] for member in team] == [low, high])


def far_apart(prompt, completion, prompt_ids, completion_ids, team, **row):
    """Each agent writes one digit, and the second must exceed the first by eight or more."""
    return float([member["completion"] for member in team] in (["0", "8"], ["0", "9"], ["1", "9"]))
