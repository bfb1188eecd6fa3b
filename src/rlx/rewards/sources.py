"""The user's files that a reward's settings name."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from rlx import plugins
from rlx.rewards.config import RewardConfig


def read_sources(cfg: RewardConfig, key: str = "reward") -> dict[str, str]:
    """The text of each file that `cfg` names, and of what those import from their folders, by path."""
    sources: dict[str, str] = {}
    for place, term in enumerate(cfg.terms()):
        sources |= plugins.read(f"{key}.{'plus' if place else 'function'}", term.reward)
    return sources | (plugins.read(f"{key}.checker", cfg.checker) if cfg.checker else {})


def named_files(cfg: RewardConfig) -> list[str]:
    """Without their imports, which are no part of a run's identity."""
    named = [*(term.reward for term in cfg.terms()), *filter(None, [cfg.checker])]
    files = [plugins.locate(name)[0] for name in named if plugins.is_file(name)]
    return list(dict.fromkeys(map(str, files)))


def absolute(cfg: RewardConfig) -> RewardConfig:
    return _rename_files(cfg, lambda path, name: f"{path}:{name}")


def without_paths(cfg: RewardConfig) -> RewardConfig:
    """For a run's identity only: the result names no files, so it cannot grade."""
    return _rename_files(cfg, lambda path, name: name)


def _rename_files(cfg: RewardConfig, rename: Callable[[Path, str], str]) -> RewardConfig:
    def renamed(reward: str) -> str:
        return rename(*plugins.locate(reward)) if plugins.is_file(reward) else reward

    return replace(
        cfg,
        function=cfg.function and renamed(cfg.function),
        checker=cfg.checker and renamed(cfg.checker),
        plus=[f"{term.weight}*{renamed(term.reward)}" for term in cfg.terms()[1:]],
    )
