"""Tells Hydra where the configs are."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import hydra
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, OverrideParseException
from hydra.plugins.config_source import ConfigResult
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlx.config.changes import as_text
from rlx.config.convert import explain, from_hydra, unknown_setting
from rlx.config.handwritten import read_choice, read_text
from rlx.config.schema import Config
from rlx.config.secrets import hide, hide_secrets
from rlx.config.site import site_settings, user_folder
from rlx.config.team import AGENT_SETTINGS, PRESET_TRAINER
from rlx.config.typed import as_typed, expanded, type_of
from rlx.data.config import DatasetConfig
from rlx.errors import RlxError, require_choice
from rlx.rewards.config import RewardConfig


def conf_dir() -> Path:
    """conf/ lies inside an installed package, and at the top of a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "conf" if (package / "conf").is_dir() else package.parents[1] / "conf"


class HandwrittenConfigs(FileConfigSource):
    """A folder of choices, whose values are read as the site file's are."""

    @staticmethod
    def scheme() -> str:
        return "rlx"

    def load_config(self, config_path: str) -> ConfigResult:
        file = Path(self.path, self._normalize_file_name(config_path))
        header = self._get_header_dict(read_text(file))
        package = header["package"] or config_path.rpartition("/")[0].partition("/")[0]
        values = read_choice(file, tuple(part for part in package.split(".") if part not in ("", "_global_")))
        return ConfigResult(self.provider, f"rlx://{self.path}", OmegaConf.create(values), header)


class UserConfigs(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for element in search_path.get_path():
            if element.path.removeprefix("file://") == str(conf_dir()):
                element.path = f"rlx://{conf_dir()}"
        if (folder := user_folder()).is_dir():
            search_path.append("user", f"rlx://{folder}")


def register() -> None:
    Plugins.instance().register(HandwrittenConfigs)
    Plugins.instance().register(UserConfigs)
    # For a config to name a file beside it.
    OmegaConf.register_new_resolver("config_dir", lambda: str(user_folder()), replace=True)
    store = ConfigStore.instance()
    if "schema.yaml" not in store.list(""):
        store.store(name="schema", node=Config)
    # Hydra prints and saves what it is given, so it is given no secrets.
    store.store(name="site_settings", node=as_text(hide_secrets(site_settings())))


@dataclass
class _Scoring:
    dataset: DatasetConfig = field(default_factory=DatasetConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)


def compose(overrides: Sequence[str]) -> Config:
    """The settings that a command line with these overrides gives."""
    register()
    return compose_named("config", overrides)


def compose_for_scoring(overrides: Sequence[str]) -> Config:
    """Only `dataset` and `reward` are sure to be as `compose` would give them."""
    if user_folder().is_dir() or not all(re.match(r"\W*(dataset|reward)[.=]", item) for item in overrides):
        return compose(overrides)
    if "reward" in site_settings(checked=False):
        return compose(overrides)
    ConfigStore.instance().store(name="score_schema", node=_Scoring)
    return compose_named("score", overrides)


def compose_named(name: str, overrides: Sequence[str]) -> Config:
    for item in overrides:
        refuse_launcher_setting(item)
    try:
        with hydra.initialize_config_dir(str(conf_dir()), version_base="1.3"):
            return settings_of(hydra.compose(name, list(map(as_typed, overrides))))
    except HydraException as error:
        raise RlxError(explain_hydra(error)) from error


def settings_of(tree: DictConfig) -> Config:
    """With each agent's `preset` replaced by its model and decoding. Needs Hydra running."""
    cfg = from_hydra(tree)
    # From a command line whose quotes kept it from the shell.
    if cfg.runs_dir.startswith("$"):
        cfg.runs_dir = expanded("runs_dir", cfg.runs_dir)
    for reward in cfg.rewards.values():
        # These are the site's, whichever reward runs the programs.
        reward.sandbox.readable = reward.sandbox.readable or cfg.reward.sandbox.readable
    for name, entry in cfg.team.agents.items():
        if isinstance(entry, dict) and (preset := entry.pop("preset", None)) is not None:
            choices = GlobalHydra.instance().config_loader().get_group_options("model")
            require_choice(f"team.agents.{name}.preset", preset, choices)
            other = from_hydra(hydra.compose("config", [f"model={preset}"]))
            if cfg.model.path is None:
                # A run in miniature stays one.
                other.model.path, other.model.tiny = None, cfg.model.tiny
                other.model.max_prompt_tokens = cfg.model.max_prompt_tokens
                other.decoding.max_new_tokens = cfg.decoding.max_new_tokens
            given = {
                "model": asdict(other.model),
                "decoding": asdict(other.decoding),
                PRESET_TRAINER: _replay_settings(cfg, other, choices),
            }
            merged = OmegaConf.merge(as_text(given), as_text(entry))
            cfg.team.agents[name] = OmegaConf.to_container(merged, resolve=True)
    return cfg


def _replay_settings(cfg: Config, preset: Config, models: Sequence[str]) -> dict[str, Any]:
    """A preset brings its own `shrink` and `post_num`, unless the command has changed them for all agents."""
    own = (
        from_hydra(hydra.compose("config", [f"model={cfg.model.name}"]))
        if cfg.model.name in models
        else Config()
    )
    return {
        name: getattr(preset.trainer, name)
        for name in AGENT_SETTINGS
        if getattr(cfg.trainer, name) == getattr(own.trainer, name)
    }


def refuse_launcher_setting(override: str) -> None:
    """hydra-submitit-launcher takes Slurm's settings under hydra.launcher, and rlx under launcher."""
    if found := re.match(r"\W*hydra\.launcher\.([\w.-]+)", override):
        key = f"launcher.{found[1]}"
        if not type_of(tuple(key.split("."))):
            raise RlxError(f"rlx reads nothing under hydra.launcher. {unknown_setting(key)}")
        raise RlxError(
            f"rlx reads nothing under hydra.launcher. Did you mean {key}? It applies with and without -m."
        )


def explain_hydra(error: Exception) -> str:
    """Hydra's own advice for a mistyped key is to add it with a +, which is never the remedy here."""
    text = str(error)
    if typed := re.match(r"Could not override '([^']+)'\.", text):
        key = typed[1]
        if re.search(r"\.(env|additional_parameters|variants|agents|\w*options)\.", key):
            return f"{key} is a new entry. Add it with +{key}=VALUE."
        return unknown_setting(key)
    cause = error if isinstance(error, OmegaConfBaseException) else error.__cause__
    if isinstance(cause, OmegaConfBaseException) and cause.full_key:
        return explain(cause)
    if isinstance(error, OverrideParseException):
        return (
            f"Hydra cannot parse {hide(error.override)}. "
            "Put a value with brackets, commas, quotes or = in quotes: \"key='value'\"."
        )
    return hide(text.partition("Config search path:")[0].strip())
