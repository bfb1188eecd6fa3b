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
from rlx.environments.config import ENVIRONMENT_RESOURCE_KEYS
from rlx.rewards.config import RESOURCE_KEYS
from rlx.rewards.sources import without_paths
from rlx.serving.config import JUDGE_RESOURCE_KEYS

Identity = dict[str, Any]

# These may change when a run is resumed.
_FREE = (
    *("epochs", "runs_dir", "name", "launcher", "tracking", "checkpoint", "engine"),
    *("trainer.memory", "trainer.max_logprob_gap"),
    *("rollout.concurrency", "rollout.save_every", "rollout.merge_shards", "rollout.max_trajectories"),
    *(f"reward.{key}" for key in RESOURCE_KEYS),
    *(f"environment.{key}" for key in ENVIRONMENT_RESOURCE_KEYS),
    *(f"judge.{key}" for key in JUDGE_RESOURCE_KEYS),
)
_LISTS_OF_PATHS = ("trainer.preferences.comparator_paths", "environment.tools")
_NO_DEFAULT = "(not set)"


def affects_results(key: str) -> bool:
    key = _as_main(key)
    # This only decides whether a dataset is refused.
    if key.endswith(".max_bad_share"):
        return False
    return not any(key == free or key.startswith(f"{free}.") for free in _FREE)


def _as_main(key: str) -> str:
    """A further reward's key as that of `reward`."""
    return re.sub(r"^rewards\.[^.]+\.", "reward.", key)


@cache
def _defaults() -> dict[str, Any]:
    return flatten(asdict(Config())) | flatten(asdict(DatasetConfig()), "eval.dataset.")


def _default(key: str) -> Any:
    return _defaults().get(
        re.sub(r"^(eval\.)?datasets\.[^.]+\.", "eval.dataset.", _as_main(key)), _NO_DEFAULT
    )


def identity(cfg: Config, digests: Mapping[str, str]) -> Identity:
    """`digests` maps the key of each local file to a hash of its contents, which stands for its path."""
    rewards = {name: without_paths(reward) for name, reward in cfg.rewards.items()}
    values = asdict(replace(cfg, reward=without_paths(cfg.reward), rewards=rewards))
    values["eval"]["variants"] = {
        name: changes for name, changes in cfg.eval.variants.items() if changes is not None
    }
    del values["team"]["agents"]
    settings = flatten(values) | _team(cfg)
    # An entry counts even where all its settings are defaults, and the order of the sets decides the draws.
    settings |= {"datasets": list(cfg.datasets) or {}, "rewards": sorted(cfg.rewards) or {}}
    # A digest stands for one of the listed paths.
    for key in _LISTS_OF_PATHS:
        settings |= {f"{key}.{place}": path for place, path in enumerate(settings.pop(key))}
    if "trado-8b-thinking" in (cfg.model.name, *(agent.model.name for agent in cfg.agents())):
        # Its preset sets this, and the names of stored runs were made without it.
        settings = {key: value for key, value in settings.items() if not key.endswith(".stop_at_end_of_turn")}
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
        found |= (
            flatten(changes, f"{agent.key}trainer.")
            if (changes := cfg.team.trainer_changes(agent.name))
            else {}
        )
    return found


def default_name(cfg: Config, identity: Identity) -> str:
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:8]
    model = cfg.model.name if cfg.model.path else f"tiny-{cfg.model.name}"
    return re.sub(r"[^\w.-]", "_", f"{model}-{cfg.dataset.name}-{cfg.trainer.name}-{digest}")


def differences(stored: Identity, asked: Identity) -> list[str]:
    pairs = {key: [side.get(key, _default(key)) for side in (stored, asked)] for key in stored | asked}
    return [f"{key}: {was!r} -> {now!r}" for key, (was, now) in sorted(pairs.items()) if was != now]
