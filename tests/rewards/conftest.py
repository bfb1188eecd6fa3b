import pytest

from rlx.rewards.config import RewardConfig
from rlx.rewards.grader import Grader


@pytest.fixture(scope="module")
def grader():
    with Grader(RewardConfig(), {}, workers=2) as opened:
        yield opened


@pytest.fixture
def grade(grader):
    return lambda attempt: grader.grade([attempt])[0]
