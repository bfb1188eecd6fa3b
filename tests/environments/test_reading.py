"""Episodes in `rlx samples` and the report, and a user's own messages between a team's turns."""

import json
import re
from pathlib import Path

import pytest
from harness import MINIMAL, setting
from inprocess import trajectories, walk_through

from rlx import RlxError
from rlx.config.compose import compose
from rlx.reporting.samples import highlights
from rlx.rewards.feedback import FeedbackConfig
from rlx.rollout.transition import Transition
from rlx.tree import actions_of, episodes_of, next_nodes

pytestmark = pytest.mark.xdist_group("environments")

HERE = Path(__file__).parent
BASE = [*MINIMAL, "launcher=local", "launcher.filesystem_wait_s=0", "decoding.max_new_tokens=4"]


def test_an_episode_is_shown_as_a_conversation_and_ranked_by_its_return(tmp_path, cli):
    settings = ["environment=python", setting("environment.factory", f"{HERE}/games.py:Echo")]
    launch = walk_through(compose([*BASE, *settings, "+environment.options.says='<b>'"]), tmp_path)
    episodes = episodes_of(trajectories(launch, 1, "grade"))
    rewards = sorted(([item.grade.reward for item in each] for each in episodes), key=sum, reverse=True)
    shown = cli("samples", launch.run.path, "--limit=1")
    assert shown.startswith(f"return {sum(rewards[0]):.4g}, ") and "3 turns, ending done" in shown
    labels = re.findall(r"^  (\w+(?: \d)?) ", shown, re.MULTILINE)
    assert labels[:7] == ["prompt", "reply 1", "reward", "observed", "reply 2", "reward", "observed"]
    steps = list(map(float, re.findall(r"^  reward +(\S+)$", shown, re.MULTILINE)))
    assert steps in rewards and sum(steps) == pytest.approx(sum(rewards[0]))
    records = [
        json.loads(line) for line in cli("samples", launch.run.path, "--limit=1", "--json").splitlines()
    ]
    assert [(each["turn"], each["reward"]) for each in records] == list(enumerate(steps, 1))

    (extremes,) = highlights(launch.run, 2).values()
    assert [each.grade.reward for each in extremes] == pytest.approx([sum(rewards[0]), sum(rewards[-1])])
    cli("report", launch.run.path, "--html", tmp_path / "report.html")
    first = (tmp_path / "report.html").read_text().split("<article>")[1]
    assert len(re.findall(r"reply \d, reward", first)) == first.count("&lt;b&gt;") == 3
    assert first.count("Game ") == 1


@pytest.mark.parametrize("whole_prompt", [False, True])
def test_a_comlrl_transition_is_given_each_branchs_own_history(tmp_path, whole_prompt):
    settings = ["trainer=magrpo", "rollout.turns=3", "rollout.tasks=1", "rollout.group_size=2"]
    settings += [
        "rollout.stop_above=null",
        "model.prompt.format=raw",
        f"feedback.whole_prompt={whole_prompt}",
    ]
    settings += [setting("feedback.mode", f"{HERE}/toolbox.py:external_transition")]
    launch = walk_through(compose([*BASE, *settings]), tmp_path)
    earlier = [item for stage in ("grade", "grade_2") for item in trajectories(launch, 1, stage)]
    nodes = {node.parent: node for node in next_nodes(earlier, 2)}
    last = actions_of(trajectories(launch, 1, "grade_3"))
    assert len(nodes) == 4 and len(last) == 8
    for item in (item for action in last for item in action):
        node = nodes[item.parent]
        (first, told_first), (second, told) = node.history(item.agent)
        reward = node.path[-1][0].grade.reward
        assert told == f"{item.agent}/2/{sum((first + second).encode())}/{reward:.5f}"
        assert told in item.prompt and (told_first in item.prompt) != whole_prompt

    broken = Transition(FeedbackConfig(mode=f"{HERE}/toolbox.py:one_message"))
    with pytest.raises(RlxError, match="a text for each of the 2 agents"):
        broken.messages(type("Task", (), {"question": "ab", "row": {}}), (last[0],))


def test_a_transition_that_needs_other_arguments_is_refused():
    with pytest.raises(RlxError, match="It may take, by name: prompt, agent_completions"):
        Transition(FeedbackConfig(mode=f"{HERE}/toolbox.py:divide"))
