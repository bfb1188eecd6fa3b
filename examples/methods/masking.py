"""Views that split a response between them, so that each token is scored exactly once.

python launch.py experiment=quickstart trainer.masking=examples/methods/masking.py:random_order
"""

import numpy as np

import rlx


def random_order(response: rlx.Response, rng: np.random.Generator, views: int = 4) -> list[rlx.View]:
    """Reveal the response in a random order, a share at a time. Each view scores the next share."""
    shares = np.array_split(rng.permutation(len(response.tokens)), views)
    # End-of-text after the stop token would give the response's length away.
    after = np.arange(len(response.tokens), response.decoding.max_new_tokens)
    return [
        rlx.View(hidden=np.concatenate([*shares[number:], after]), scored=share)
        for number, share in enumerate(shares)
    ]
