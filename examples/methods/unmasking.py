"""An unmasking rule that looks at the whole distribution, and not only at the drawn token.

python launch.py experiment=quickstart decoding.strategy=examples/methods/unmasking.py:low_entropy
"""

import rlx


def low_entropy(block: rlx.Block, nats: float = 0.5) -> list[int]:
    """Commit every position whose entropy is at most `nats`, or else the one with the least."""
    limit = max(nats, min(block.entropy))
    return [index for index, entropy in enumerate(block.entropy) if entropy <= limit]
