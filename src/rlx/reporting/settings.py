"""The settings by which runs are compared."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from rlx.config.convert import flatten
from rlx.config.identity import affects_results
from rlx.config.schema import Config
from rlx.config.secrets import hide

Settings = dict[str, Any]

# Shell lines and variables are the site's business, and no one compares runs by them.
_SITE = {"env", "setup", "additional_parameters"}
# Choosing one of these changes many other settings, so it is the best account of why they differ.
_CHOICES = ("model.name", "dataset.name", "trainer.name", "reward.name")
_PLACES = ("name", "runs_dir", "tracking.uri", "tracking.experiment")


def flat_settings(cfg: Config) -> Settings:
    return {
        key: hide(value) if isinstance(value, str) else value
        for key, value in flatten(asdict(cfg)).items()
        if value != {}
        and not (key.startswith("launcher.") and (value is None or _SITE & set(key.split("."))))
    }


def differing(runs: Sequence[Settings]) -> list[str]:
    """The keys on which the runs disagree, the most telling first."""
    keys = dict.fromkeys(key for settings in runs for key in settings if key not in _PLACES)
    found = [key for key in keys if len({shown(settings.get(key)) for settings in runs}) > 1]

    def order(key: str) -> tuple[bool, ...]:
        return key not in _CHOICES, not all(key in settings for settings in runs), not affects_results(key)

    return sorted(found, key=order)


def telling(runs: Sequence[Settings]) -> list[str]:
    """Few of the differing keys that tell the runs apart as well as all of them do."""
    chosen: list[str] = []
    for key in differing(runs):
        if _kinds(runs, [*chosen, key]) > _kinds(runs, chosen):
            chosen.append(key)
    return chosen


def _kinds(runs: Sequence[Settings], keys: Sequence[str]) -> int:
    return len({tuple(shown(settings.get(key)) for key in keys) for settings in runs})


def shown(value: Any) -> str:
    """As it would be typed in an override."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def short_key(key: str) -> str:
    return key.removesuffix(".name") if key in _CHOICES else key


def short_label(overrides: str) -> str:
    """`model=sdar trainer.lr=0.1` as `sdar lr=0.1`, since lists of runs have narrow columns."""
    pairs = [item.lstrip("+").partition("=") for item in re.split(r" (?=[+~]*[\w.@/-]+=)", overrides)]
    ends = [key.rpartition(".")[2] for key, _, _ in pairs]
    return " ".join(
        value if f"{key}.name" in _CHOICES else f"{end if ends.count(end) == 1 else key}{equals}{value}"
        for (key, equals, value), end in zip(pairs, ends, strict=True)
    )
