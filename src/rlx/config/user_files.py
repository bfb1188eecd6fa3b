"""The user's Python files that a run's settings name: what the run keeps, and what stands in its identity."""

import copy
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rlx import plugins
from rlx.config.schema import Config
from rlx.data.template import is_template
from rlx.rewards.sources import absolute, named_files, read_sources

TRAINER_PLUGINS = ("advantage", "masking", "loss")


@dataclass(frozen=True)
class UserFiles:
    # The text of the rewards' files and of their imports, by path.
    rewards: dict[str, str]
    # Likewise of every other plug-in.
    plugins: dict[str, str]
    # What stands for each setting in the run's identity.
    digests: dict[str, str]


def with_absolute_files(cfg: Config) -> Config:
    """Jobs and resumes do not start in the folder where the command was typed."""
    cfg = copy.deepcopy(cfg)
    cfg.reward = absolute(cfg.reward)
    cfg.rewards = {name: absolute(reward) for name, reward in cfg.rewards.items()}
    for _, section, name in _plugins(cfg):
        section[name] = plugins.absolute(section[name])
    return cfg


def read_user_files(cfg: Config) -> UserFiles:
    rewards = read_rewards(cfg)
    texts, digests = dict[str, str](), reward_digests(cfg, rewards)
    for key, reference in plugin_files(cfg).items():
        texts |= plugins.read(key, reference)
        digests[key] = plugins.digest(reference, texts)
    return UserFiles(rewards, texts, digests)


def read_rewards(cfg: Config) -> dict[str, str]:
    rewards = cfg.named_rewards().items()
    return {path: text for key, reward in rewards for path, text in read_sources(reward, key).items()}


def reward_digests(cfg: Config, sources: plugins.Sources) -> dict[str, str]:
    """Without their imports, since the names of stored runs were made without them."""
    return {
        key: hashlib.sha256("\0".join(sources[path] for path in files).encode()).hexdigest()
        for key, reward in cfg.named_rewards().items()
        if (files := named_files(reward))
    }


def plugin_files(cfg: Config) -> dict[str, str]:
    """Each setting other than a reward that is FILE.py:NAME, by its key."""
    return {key: section[name] for key, section, name in _plugins(cfg)}


def _plugins(cfg: Config) -> Iterator[tuple[str, Any, str | int]]:
    trainers: dict[str, Any] = {"trainer": vars(cfg.trainer)}
    decodings: dict[str, Any] = {"decoding": vars(cfg.decoding)}
    decodings |= {f"eval.variants.{name}": changes for name, changes in cfg.eval.variants.items()}
    for agent, entry in cfg.team.agents.items():
        trainers[f"team.agents.{agent}.trainer"] = (entry or {}).get("trainer")
        decodings[f"team.agents.{agent}.decoding"] = (entry or {}).get("decoding")
    datasets = {
        key: vars(each) for key, each in cfg.named_datasets().items() if not is_template(each.prompt or "")
    }
    for sections, names in (
        (trainers, TRAINER_PLUGINS),
        (decodings, ["strategy"]),
        (datasets, ["prompt"]),
        ({"environment": vars(cfg.environment)}, ["factory"]),
        ({"feedback": vars(cfg.feedback)}, ["mode"]),
    ):
        for key, section in sections.items():
            for name in names:
                if plugins.is_file((section or {}).get(name)):
                    yield f"{key}.{name}", section, name
    for place, tool in enumerate(cfg.environment.tools):
        if plugins.is_file(tool):
            yield f"environment.tools.{place}", cfg.environment.tools, place
