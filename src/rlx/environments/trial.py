"""Plays one step without a model, so that a broken environment is refused before anything is queued."""

from typing import Any

from rlx import plugins
from rlx.data.task import Task
from rlx.environments.config import EnvironmentConfig
from rlx.environments.pool import EnvironmentFailure, EnvironmentMethod, EnvironmentPool
from rlx.environments.step import ToolOffer
from rlx.errors import RlxError
from rlx.rewards.config import SandboxConfig

_REPLY = "I am not sure."


def require_prompt(opening: object, task: Task) -> None:
    if opening is None and task.messages and not task.question:
        raise EnvironmentFailure(
            f"reset() gave no prompt, and the row has no question. Its columns are {', '.join(task.row)}. "
            "Return a prompt, or set dataset.columns.question=NAME."
        )


def try_environment(
    cfg: EnvironmentConfig, sources: plugins.Sources, task: Task, sandbox: SandboxConfig | None = None
) -> list[str]:
    """Returns lines to show."""
    with EnvironmentPool(cfg, sources, sandbox) as pool:

        def call(method: EnvironmentMethod, *arguments: Any) -> Any:
            pool.call(0, method, *arguments)
            while not (results := pool.results(wait_s=0.1)):
                pass
            if isinstance(failure := results[0], EnvironmentFailure):
                reply = f", with the reply {_REPLY!r}" if method == "step" else ""
                raise RlxError(f"The environment was tried on task {task.id}{reply}, and {failure}")
            return results[0]

        opening = call("reset", task.row, 0)
        try:
            require_prompt(opening, task)
        except EnvironmentFailure as failure:
            raise RlxError(f"The environment was tried on task {task.id}, and {failure}") from failure
        step = call("step", _REPLY).step
        call("close")
    if isinstance(opening, ToolOffer):
        names = ", ".join(schema["function"]["name"] for schema in opening.schemas)
        return [f"The model may call these tools: {names}."]
    outcome = "ended the episode" if step.done else "went on"
    return [
        f"The environment gave a made-up reply to task {task.id} a reward of {step.reward:g}, and {outcome}."
    ]
