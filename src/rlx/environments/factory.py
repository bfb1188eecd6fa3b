"""From the settings to what makes an episode's environment."""

import inspect
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from rlx import plugins
from rlx.environments.config import EnvironmentConfig
from rlx.environments.python_tool import PythonSetup, PythonTool
from rlx.environments.step import Environment
from rlx.errors import RlxError


def load_factory(
    cfg: EnvironmentConfig, sources: plugins.Sources, python: PythonSetup | None = None
) -> Callable[[], Environment]:
    """Runs the user's code, so only the host process calls this. Each kind imports what it needs."""
    match cfg.name:
        case "python":
            kind = _users_class(cfg, sources)
            if inspect.isclass(kind) and hasattr(kind, "reset") and not hasattr(kind, "step"):
                raise RlxError(
                    f"environment.factory={cfg.factory} has no method `step`. Add one, or if the class was "
                    "written for TRL, choose environment=trl."
                )
            return partial(kind, **cfg.options)
        case "tools" | "trl":
            return _with_tools(cfg, sources, PythonTool(python) if python else None)
        case "openenv":
            from rlx.environments.openenv import OpenEnvEnvironment, action_field

            return partial(OpenEnvEnvironment, cfg, action_field(cfg))
    raise ValueError(f"There is no environment of the kind {cfg.name!r}.")


def _users_class(cfg: EnvironmentConfig, sources: plugins.Sources) -> Any:
    assert cfg.factory
    plugin = plugins.load("environment.factory", cfg.factory, sources=sources, live_imports=True)
    try:
        inspect.signature(plugin.function).bind(**cfg.options)
    except TypeError as error:
        raise RlxError(
            f"environment.factory={cfg.factory} does not fit its options: {error}. "
            "An option is given as +environment.options.NAME=VALUE."
        ) from error
    return plugin.function


def _with_tools(
    cfg: EnvironmentConfig, sources: plugins.Sources, python: PythonTool | None
) -> Callable[[], Environment]:
    from rlx.environments.tools import Tool, ToolEnvironment
    from rlx.environments.trl import TrlEnvironment, methods_as_tools

    key, built_in = "environment.tools", {"python": python.python} if python else {}
    loaded = (plugins.load(key, name, built_in, sources=sources, live_imports=True) for name in cfg.tools)
    tools = [Tool.of(plugin.function, f"{key}: {plugin.value}") for plugin in loaded]
    kind = _users_class(cfg, sources) if cfg.name == "trl" else None
    methods = methods_as_tools(kind, cfg) if kind else []
    for name, count in Counter(tool.name for tool in [*tools, *methods]).items():
        if count > 1:
            raise RlxError(f"{count} tools are named {name}. Rename or remove one.")
    if kind:
        return partial(TrlEnvironment, cfg, kind, methods, tools, python)
    return partial(ToolEnvironment, cfg, tools, python)
