"""What makes two runs the same run: the settings and file contents that affect results."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import cache
from typing import Any

from rlx.config.convert import flatten
from rlx.config.schema import Config
from rlx.config.team import Agent
from rlx.data.config import DatasetConfig
from rlx.rewards.config import RESOURCE_KEYS
from rlx.rewards.sources import without_paths
from rlx.serving.config import JUDGE_RESOURCE_KEYS

Identity = dict[str, Any]

# These may change when a run is resumed.
_FREE = (
    *("epochs", "runs_dir", "name", "launcher", "tracking", "checkpoint", "engine"),
    *("trainer.memory", "trainer.max_logprob_gap"),
    *("rollout.concurrency", "rollout.save_every", "rollout.max_trajectories"),
    *(f"reward.{key}" for key in RESOURCE_KEYS),
    *(f"judge.{key}" for key in JUDGE_RESOURCE_KEYS),
)
_COMPARATORS = "trainer.preferences.comparator_paths"
_NO_DEFAULT = "(not set)"


def affects_results(key: str) -> bool:
    return not any(key == free or key.startswith(f"{free}.") for free in _FREE)


@cache
def _defaults() -> dict[str, Any]:
    return flatten(asdict(Config())) | flatten(asdict(DatasetConfig()), "eval.dataset.")


def _default(key: str) -> Any:
    return _defaults().get(re.sub(r"^eval\.datasets\.[^.]+\.", "eval.dataset.", key), _NO_DEFAULT)


def identity(cfg: Config, digests: Mapping[str, str]) -> Identity:
    """`digests` maps the key of each local file to a hash of its contents, which stands for its path."""
    values = asdict(replace(cfg, reward=without_paths(cfg.reward)))
    values["eval"]["variants"] = {
        name: changes for name, changes in cfg.eval.variants.items() if changes is not None
    }
    del values["team"]["agents"]
    settings = flatten(values) | _team(cfg)
    # A digest stands for one of the listed paths.
    for place, path in enumerate(settings.pop(_COMPARATORS)):
        settings[f"{_COMPARATORS}.{place}"] = path
    settings |= {key: f"contents {digest[:16]}" for key, digest in digests.items()}
    return {
        key: value
        for key, value in sorted(settings.items())
        if affects_results(key) and value != _default(key)
    }


def _team(cfg: Config) -> dict[str, Any]:
    """The agents' order, and where each departs from the run's own model and decoding."""
    agents = cfg.agents()
    if len(agents) == 1:
        return {}
    shared = flatten(asdict(Agent("", cfg.model, cfg.decoding)))
    found: dict[str, Any] = {"team.agents": [agent.name for agent in agents]}
    for agent in agents:
        own = flatten(asdict(replace(agent, name="")))
        found |= {agent.key + key: value for key, value in own.items() if value != shared[key]}
    return found


def default_name(cfg: Config, identity: Identity) -> str:
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:8]
    model = cfg.model.name if cfg.model.path else f"tiny-{cfg.model.name}"
    return re.sub(r"[^\w.-]", "_", f"{model}-{cfg.dataset.name}-{cfg.trainer.name}-{digest}")


def differences(stored: Identity, asked: Identity) -> list[str]:
    pairs = {key: [side.get(key, _default(key)) for side in (stored, asked)] for key in stored | asked}
    return [f"{key}: {was!r} -> {now!r}" for key, (was, now) in sorted(pairs.items()) if was != now]
