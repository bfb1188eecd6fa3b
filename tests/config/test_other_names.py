from dataclasses import asdict

import pytest

from rlx.config.compose import compose
from rlx.config.convert import flatten
from rlx.config.other_names import OTHER_NAMES
from rlx.config.schema import Config
from rlx.errors import RlxError


@pytest.mark.parametrize(
    ("typed", "ours"),
    [
        ("trainer.learning_rate=1e-6", "trainer.lr"),
        ("+num_generations=8", "rollout.group_size"),
        ("actor_rollout_ref.rollout.n=8", "rollout.group_size"),
        ("trainer.beta=0.04", "trainer.reference_kl_coef"),
        ("trainer.steps_per_block=2", "decoding.steps_per_block"),
    ],
)
def test_a_setting_is_recognised_under_another_name(typed, ours):
    with pytest.raises(RlxError, match=rf"Did you mean {ours}\?"):
        compose([typed])


def test_every_suggestion_is_a_setting():
    assert OTHER_NAMES.keys() - flatten(asdict(Config())).keys() == set()
