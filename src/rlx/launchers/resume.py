"""Makes a request from a run directory alone. It needs neither the source data nor a network."""

import logging
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from rlx import plugins
from rlx.config.compose import explain_hydra, refuse_launcher_setting
from rlx.config.convert import flatten, from_values
from rlx.config.identity import identity
from rlx.config.schema import Config
from rlx.config.secrets import HIDDEN, exposed_secrets, hide, hide_override
from rlx.config.site import restore_secrets
from rlx.config.typed import as_typed
from rlx.config.user_files import plugin_files, read_rewards, reward_digests, with_absolute_files
from rlx.environments.config import read_sources
from rlx.errors import RlxError
from rlx.launchers.fit import check_ranks
from rlx.launchers.preflight import (
    MEND_REWARD,
    Request,
    check_against_directory,
    check_settings,
    choose_launcher,
    warn_of_changes,
)
from rlx.launchers.start import launch_environment
from rlx.launchers.trials import check_rewards, try_episode, try_rewards, used_sets
from rlx.runs.directory import Run
from rlx.tracking.store import choose_uri

log = logging.getLogger(__name__)

_GROUPS = ("model", "dataset", "reward", "environment", "trainer", "experiment")
_PLACES = ("name", "runs_dir", "trainer.preferences.comparator_paths")
# The run keeps its own copy of the files that these name.
_REWARD_FILES = re.compile(r"(reward|rewards\.[^.]+)\.(function|plus)")


def resume_request(run: Run, overrides: Sequence[str], update_reward: bool = False) -> Request:
    """With `update_reward` the rewards' and the environment's files are read again, and may change."""
    here = {"name": run.name, "runs_dir": str(run.path.parent), "launcher": {"wait": False}}
    changes = [_parse(item, update_reward) for item in overrides]
    cfg = from_values(run.settings(), here, *changes)
    restore_secrets(cfg)
    if cfg.tracking.uri:
        cfg.tracking.uri = choose_uri(cfg.tracking.uri)
    typed = {key for change in changes for key in flatten(change)}
    _check_settings(cfg, typed)
    check_ranks(cfg, choose_launcher(cfg))
    for name, value in cfg.launcher.env.items():
        if HIDDEN in value and name not in os.environ:
            log.warning("%s was not saved, and is not set here. Export it if the jobs need it.", name)

    pins = run.pins
    # A digest stands for a path only as long as the path is the one that was read.
    digests = {key: digest for key, digest in pins.digests.items() if key not in typed}
    if update_reward:
        cfg = with_absolute_files(cfg)
        pins = replace(pins, reward_sources=read_rewards(cfg))
        digests = {key: digest for key, digest in digests.items() if key not in cfg.named_rewards()}
        digests |= reward_digests(cfg, pins.reward_sources)
        if cfg.environment.enabled:
            pins = replace(pins, plugin_sources=pins.plugin_sources | read_sources(cfg.environment))
            digests = {key: digest for key, digest in digests.items() if not key.startswith("environment.")}
            # Of all plug-ins, so that one which shares a file with the environment cannot change unnoticed.
            digests |= {
                key: plugins.digest(reference, pins.plugin_sources)
                for key, reference in plugin_files(cfg).items()
                if key in digests or key.startswith("environment.")
            }
    else:
        warn_of_changes(pins.reward_sources, MEND_REWARD)
    remedy = "A launch starts a new run with the new text."
    warn_of_changes(pins.plugin_sources, f"{remedy} {MEND_REWARD}" if cfg.environment.enabled else remedy)
    pins = replace(pins, digests=digests, identity=identity(cfg, digests))
    request = Request(cfg, run, choose_launcher(cfg), pins, mends_reward=update_reward)
    request = check_against_directory(request)
    return _try_new_reward(request) if update_reward else request


def _check_settings(cfg: Config, typed: Collection[str]) -> None:
    """A secret that the run has saved already is no reason to stop it."""
    exposed = exposed_secrets(flatten(asdict(cfg)))
    if not exposed or exposed.keys() & typed:
        check_settings(cfg)
        return
    cfg.check()
    for key, shown in exposed.items():
        log.warning("%s holds a secret (%r), which is saved in this run's files.", key, shown)


def _try_new_reward(request: Request) -> Request:
    cfg, run, pins = request.cfg, request.run, request.pins
    if request.finished:
        raise RlxError(
            f"{run.path} has finished, so a corrected reward would grade nothing. Add epochs=N to go on with "
            "it, or launch a new run."
        )
    if pins.identity == run.pins.identity and pins.reward_sources.items() <= run.pins.reward_sources.items():
        log.warning("The reward's files and settings are those that the run has already.")
        return replace(request, mends_reward=False)
    tasks = run.tasks("train").parent
    with launch_environment(cfg):
        notes = try_episode(cfg, pins.plugin_sources, sets := used_sets(cfg, pins.data, tasks))
        if cfg.environment.uses_reward:
            notes += check_rewards(cfg, pins.reward_sources, pins.data, tasks)
            notes += try_rewards(cfg, pins.reward_sources, sets, pins.models)
    for note in dict.fromkeys(notes):
        log.info("%s", note)
    return request


def _parse(text: str, update_reward: bool) -> dict[str, Any]:
    try:
        override = OverridesParser.create().parse_override(as_typed(text))
    except HydraException as error:
        raise RlxError(explain_hydra(error)) from error
    key = "launcher.kind" if override.key_or_group == "launcher" else override.key_or_group
    if _REWARD_FILES.fullmatch(key) and not update_reward:
        raise RlxError(f"A resume cannot take {hide(text)} unless it is told to. Add --update-reward.")
    if key in (*_GROUPS, *_PLACES) or override.is_sweep_override() or override.is_delete():
        raise RlxError(f"A resume cannot take {hide_override(text)}. To change that, launch a new run.")
    refuse_launcher_setting(text)
    value: Any = override.value()
    for part in reversed(key.split(".")):
        value = {part: value}
    return dict(value)
