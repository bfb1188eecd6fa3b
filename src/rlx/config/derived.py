"""The settings of a fork or of a later evaluation: a run's own, with a command line laid over them."""

import copy
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from rlx.config.changes import as_text
from rlx.config.compose import compose, compose_named, explain_hydra, register
from rlx.config.schema import Config
from rlx.config.secrets import hide_override
from rlx.config.typed import as_typed
from rlx.errors import RlxError

_GROUPS = ("trainer", "reward", "dataset", "dataset@eval.dataset", "environment", "launcher")


def sweep_of(overrides: Sequence[str]) -> list[list[str]]:
    """The command lines that values with commas stand for, as under `-m`."""
    try:
        parsed = OverridesParser.create().parse_overrides(list(map(as_typed, overrides)))
    except HydraException as error:
        raise RlxError(explain_hydra(error)) from error
    for each in parsed:
        if each.is_interval_sweep() or (each.is_sweep_override() and not list(each.sweep_string_iterator())):
            raise RlxError(f"{hide_override(each.input_line or '')} lists no values. Give them with commas.")
    return BasicSweeper.split_arguments(parsed, None)[0]


def key_of(override: str) -> str:
    """The setting that it changes. A choice changes the section that it is put in."""
    return override.partition("=")[0].lstrip("+~").rpartition("@")[2]


def within(key: str, *sections: str) -> bool:
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def compose_over(cfg: Config, overrides: Sequence[str]) -> Config:
    """A choice, such as `dataset=gsm8k`, takes the place of the run's own."""
    values = asdict(cfg)
    chosen = {key_of(item) for item in overrides}
    for section in chosen & {"dataset", "reward", "environment"}:
        del values[section]
    if "reward" in chosen:
        values["reward"] = {"sandbox": asdict(cfg.reward.sandbox)}
    if "eval.dataset" in chosen:
        values["eval"]["dataset"] = None
    if "trainer" in chosen:
        try:
            preset = compose([f"trainer={cfg.trainer.name}"]).trainer
        except RlxError as error:
            raise RlxError(
                f"The run's trainer, {cfg.trainer.name}, is no choice here, so what you changed in it is "
                "unknown. Set RLX_CONFIG_DIR to its folder, or give the trainer's settings one by one."
            ) from error
        values["trainer"] = _without(values["trainer"], asdict(preset))
    register()
    store = ConfigStore.instance()
    store.store(name="stored_settings", node=as_text(values))
    defaults = ["schema", "stored_settings", *({group: None} for group in _GROUPS), "_self_"]
    store.store(name="derived", node={"defaults": defaults})
    return compose_named("derived", overrides)


def _without(values: dict[str, Any], preset: dict[str, Any]) -> dict[str, Any]:
    """What the model or the user changed in a preset. Options go with the plug-in that they were for."""
    changed: dict[str, Any] = {}
    for key, value in values.items():
        nested = isinstance(value, dict) and not key.endswith("_options")
        if value != preset.get(key) and (key.removesuffix("_options") in (key, *changed)):
            changed[key] = _without(value, preset.get(key) or {}) if nested else value
    return changed


def for_evaluation(cfg: Config, overrides: Sequence[str]) -> Config:
    """A run of no epochs, which scores what the overrides ask for and otherwise what `cfg` does."""
    cfg, keys = copy.deepcopy(cfg), list(map(key_of, overrides))
    cfg.epochs, cfg.eval.patience = 0, None
    cfg.eval.tasks = cfg.eval.tasks or None
    variants = {name: changes for name, changes in cfg.eval.variants.items() if changes is not None}
    cfg.eval.variants = variants or {"default": {}}
    if "dataset" in keys:
        cfg.eval.dataset = None
    if any(within(key, "dataset", "eval.dataset") for key in keys):
        cfg.datasets, cfg.eval.datasets, cfg.rewards = {}, {}, {}
    if cfg.eval.dataset and (idle := next((key for key in keys if within(key, "dataset")), None)):
        raise RlxError(f"This run is evaluated on eval.dataset, so {idle} changes nothing. Set eval.{idle}.")
    decoding = {key.split(".")[1] for key in keys if key.startswith("decoding.")}
    if decoding and not any(within(key, "eval.variants") for key in keys):
        cfg.eval.variants = dict([next(iter(cfg.eval.variants.items()))])

    cfg = compose_over(cfg, overrides)
    # A variant, or an agent's own decoding, would otherwise undo what was typed.
    for name, changes in cfg.eval.variants.items():
        for setting in decoding if isinstance(changes, dict) else ():
            if not {f"eval.variants.{name}", f"eval.variants.{name}.{setting}"} & set(keys):
                changes[setting] = getattr(cfg.decoding, setting)
    if not cfg.variants():
        raise RlxError("These settings leave nothing to evaluate. Check eval.tasks and eval.variants.")
    # An epoch's tasks limit the shards, and there is no epoch.
    cfg.rollout.tasks = max(cfg.rollout.tasks, cfg.rollout.shards)
    return cfg
