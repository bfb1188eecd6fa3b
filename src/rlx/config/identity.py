"""What makes two runs the same run: the settings and file contents that affect results."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from rlx.config.convert import flatten
from rlx.config.schema import Config
from rlx.data.config import DatasetConfig
from rlx.rewards.config import RESOURCE_KEYS
from rlx.rewards.sources import without_paths

Identity = dict[str, Any]

# These may change when a run is resumed.
_FREE = (
    *("epochs", "runs_dir", "name", "launcher", "tracking", "checkpoint"),
    *("trainer.memory", "rollout.concurrency", "rollout.save_every"),
    *(f"reward.{key}" for key in RESOURCE_KEYS),
)


def affects_results(key: str) -> bool:
    return not any(key == free or key.startswith(f"{free}.") for free in _FREE)


def _defaults() -> dict[str, Any]:
    return flatten(asdict(Config())) | flatten(asdict(DatasetConfig()), "eval.dataset.")


def identity(cfg: Config, digests: Mapping[str, str]) -> Identity:
    """`digests` maps the key of each local file to a hash of its contents, which stands for its path."""
    values = asdict(replace(cfg, reward=without_paths(cfg.reward)))
    values["eval"]["variants"] = {
        name: changes for name, changes in cfg.eval.variants.items() if changes is not None
    }
    settings = flatten(values) | {key: f"contents {digest[:16]}" for key, digest in digests.items()}
    defaults = _defaults()
    return {
        key: value
        for key, value in sorted(settings.items())
        if affects_results(key) and (key not in defaults or value != defaults[key])
    }


def default_name(cfg: Config, identity: Identity) -> str:
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:8]
    model = cfg.model.name if cfg.model.path else f"tiny-{cfg.model.name}"
    return re.sub(r"[^\w.-]", "_", f"{model}-{cfg.dataset.name}-{cfg.trainer.name}-{digest}")


def differences(stored: Identity, asked: Identity) -> list[str]:
    defaults = _defaults()
    pairs = {key: [side.get(key, defaults.get(key)) for side in (stored, asked)] for key in stored | asked}
    return [f"{key}: {was!r} -> {now!r}" for key, (was, now) in sorted(pairs.items()) if was != now]
