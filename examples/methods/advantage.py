"""Advantages from ranks, so that one outlying reward cannot take over its group.

python launch.py experiment=quickstart trainer.advantage=examples/methods/advantage.py:by_rank
"""

import rlx


def by_rank(group: rlx.Group) -> list[float]:
    """The share of the other completions that each one beats, less the share that beat it."""
    others = max(len(group.rewards) - 1, 1)
    return [sum((own > other) - (own < other) for other in group.rewards) / others for own in group.rewards]
