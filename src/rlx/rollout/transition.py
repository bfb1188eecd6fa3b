"""`feedback.mode=FILE.py:NAME`: the user's own messages between turns, as CoMLRL's `external_transition`."""

import inspect
import logging
import reprlib
from typing import Any

from rlx import plugins
from rlx.data.task import Task
from rlx.environments.checks import without_middle
from rlx.rewards.feedback import FeedbackConfig
from rlx.tree import Action

log = logging.getLogger(__name__)

_HISTORIES = ("prompt_history_per_agent", "response_history_per_agent")
_ARGUMENTS = ("prompt", "agent_completions", "num_agents", *_HISTORIES)
# CoMLRL passes neither, so a function gets them only if it names them.
_ON_REQUEST = ("row", "reward")


class Transition:
    def __init__(self, cfg: FeedbackConfig) -> None:
        self._cfg, self._plugin = cfg, plugins.load("feedback.mode", cfg.mode)
        signature = inspect.signature(self._plugin.function)
        takes_any = any(each.kind == each.VAR_KEYWORD for each in signature.parameters.values())
        self._names = [
            name
            for name in (*_ARGUMENTS, *_ON_REQUEST)
            if name in signature.parameters or (takes_any and name in _ARGUMENTS)
        ]
        try:
            signature.bind(**dict.fromkeys(self._names))
        except TypeError as error:
            offered = ", ".join((*_ARGUMENTS, *_ON_REQUEST))
            raise self._plugin.error(
                f"cannot be called: {error}. It may take, by name: {offered}."
            ) from error

    def messages(self, task: Task, path: tuple[Action, ...]) -> list[str]:
        """One for each agent. `path` has a branch's joint actions, the one to be answered last."""
        agents, grade = range(len(path[-1])), path[-1][0].grade
        offered: dict[str, Any] = {
            "prompt": task.question,
            "agent_completions": [item.text for item in path[-1]],
            "num_agents": len(agents),
            "prompt_history_per_agent": [
                [task.question, *(action[agent].feedback for action in path[:-1])] for agent in agents
            ],
            "response_history_per_agent": [[action[agent].text for action in path] for agent in agents],
            "row": dict(task.row),
            "reward": grade and grade.reward,
        }
        told = self._plugin(**{name: offered[name] for name in self._names})
        is_texts = isinstance(told, list | tuple) and all(isinstance(text, str) for text in told)
        if not is_texts or len(told) != len(agents):
            raise self._plugin.error(
                f"returned {reprlib.repr(told)}, and must return a list with a text for each of the "
                f"{len(agents)} agents."
            )
        most = self._cfg.max_characters
        if (longest := max(map(len, told))) > most:
            log.warning("A message of %d characters was cut to feedback.max_characters=%d.", longest, most)
        # A program's output may hold half of a character, which no tokenizer takes.
        return [without_middle(text.encode(errors="replace").decode(), most) for text in told]
