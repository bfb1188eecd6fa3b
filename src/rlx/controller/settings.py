"""The controller's settings, from a launch command's."""

from collections.abc import Sequence

from hydra.core.global_hydra import GlobalHydra

from rlx import plugins
from rlx.config.compose import compose
from rlx.config.schema import Config
from rlx.errors import RlxError, require


def read_settings(overrides: Sequence[str]) -> Config:
    require(not isinstance(overrides, str), "settings", overrides, "a list of KEY=VALUE texts")
    chooses_dataset = any(item.startswith(("dataset=", "experiment=")) for item in overrides)
    # The caller may be a Hydra app itself, and there can be only one.
    shared = GlobalHydra.instance()
    theirs, shared.hydra = shared.hydra, None
    try:
        cfg = compose([*([] if chooses_dataset else ["dataset=custom"]), *overrides])
    finally:
        GlobalHydra.instance().hydra = theirs
    for key in ("model", "reward", "decoding", "environment"):
        getattr(cfg, key).check(key)
    cfg.model.family.check_decoding(cfg.decoding)
    for name, least in (("tasks", 1), ("group_size", 1), ("concurrency", 1), ("staleness", 0)):
        value = getattr(cfg.rollout, name)
        require(value >= least, f"rollout.{name}", value, f"at least {least}")
    for key, asked in {
        "A team": any(cfg.team.agents.values()),
        "rollout.turns": cfg.rollout.turns > 1,
        "Training on several datasets": bool(cfg.datasets),
        "reward=process": cfg.reward.process.enabled,
        "model.special_tokens or model.from_autoregressive": cfg.model.adapts,
    }.items():
        if asked:
            raise RlxError(f"{key} needs a launched run. The controller samples from one model as it is.")
    # Workers may start after the caller has changed its working directory.
    cfg.environment.factory = cfg.environment.factory and plugins.absolute(cfg.environment.factory)
    cfg.environment.tools = list(map(plugins.absolute, cfg.environment.tools))
    return cfg
