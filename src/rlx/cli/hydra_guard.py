"""Looks at a command before Hydra acts on it, and keeps secrets out of the files that Hydra writes."""

import math
import os
from pathlib import Path
from typing import Any, cast

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import RangeSweep
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from rlx.cli.process import reporting_errors
from rlx.config.compose import refuse_launcher_setting
from rlx.config.convert import flatten
from rlx.config.limits import MOST_RUNS
from rlx.config.secrets import exposed_secrets, hide_override, hide_secrets, hide_value
from rlx.errors import RlxError

# Each multirun.yaml that Hydra was kept from writing, and what may be saved in its place.
held_back: dict[Path, dict[str, Any]] = {}


class Guard(Callback):
    """Hydra turns a callback's errors into warnings, so these exit instead."""

    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        with reporting_errors():
            # Without -m, Hydra uses no launcher at all.
            for item in config.hydra.overrides.hydra:
                refuse_launcher_setting(item)
            _check(config, launches_itself=True)

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        with reporting_errors():
            _check(config, launches_itself=_is_ours(config))
            if str(config.hydra.sweeper._target_).endswith("BasicSweeper"):
                _check_sweep_size(list(config.hydra.overrides.task))
                _hold_back(Path(config.hydra.sweep.dir).absolute() / "multirun.yaml", config)


def _is_ours(config: DictConfig) -> bool:
    return str(config.hydra.launcher._target_).endswith("RlxLauncher")


def check_launcher(config: DictConfig) -> None:
    for key in config.hydra.launcher if _is_ours(config) else ():
        if key != "_target_":
            refuse_launcher_setting(f"hydra.launcher.{key}")


def _check(config: DictConfig, launches_itself: bool) -> None:
    check_launcher(config)
    if launches_itself and config.hydra.output_subdir is None:
        return
    if launches_itself or config.hydra.output_subdir or "submitit" in config.hydra.launcher._target_:
        values, typed = _values(config), config.hydra.overrides.task
        if (
            hide_secrets(values) != values
            or exposed_secrets(flatten(values))
            or any(hide_override(item) != item for item in typed)
        ):
            raise RlxError(
                "With this hydra/launcher or hydra.output_subdir, Hydra saves the settings itself, and they "
                "hold a secret. Export it before launching, or put it in the site file."
            )


def _check_sweep_size(overrides: list[str]) -> None:
    runs = 1
    for override in OverridesParser.create().parse_overrides(overrides):
        if isinstance(sweep := override.value(), RangeSweep):
            runs *= max(0, math.ceil(((sweep.stop or 0) - (sweep.start or 0)) / (sweep.step or 1)))
        elif override.is_choice_sweep():
            runs *= len(cast(Any, sweep).list)
    if runs > MOST_RUNS:
        raise RlxError(f"This sweep has {runs:,} runs, and the limit is {MOST_RUNS:,}. Check its ranges.")


def _hold_back(file: Path, config: DictConfig) -> None:
    """Hydra's sweeper is about to save the settings and the command line there, with any secret in them."""
    held_back[file] = _without_secrets("", _values(config))
    file.parent.mkdir(parents=True, exist_ok=True)
    file.unlink(missing_ok=True)
    file.symlink_to(os.devnull)


def _values(config: DictConfig) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(config))


def _without_secrets(name: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_secrets(str(key), item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_secrets(name, item) for item in value]
    if not isinstance(value, str):
        return value
    if name == "override_dirname":
        return ""
    return hide_override(value) if name == "task" else hide_value(name, value)
