"""Refuses settings that are each possible, but cannot work together."""

from typing import TYPE_CHECKING

from rlx.errors import RlxError, require

if TYPE_CHECKING:
    from rlx.config.schema import Config


def check_combinations(cfg: "Config") -> None:
    agents, trainer = cfg.agents(), cfg.trainer
    for agent in agents:
        agent.model.check(f"{agent.key}model")
        agent.decoding.check(f"{agent.key}decoding")
        agent.decoding.check_family(agent.model.family, f"{agent.key}decoding")
        trainer.check_family(agent.model.family)
        for name, decoding in cfg.eval_decodings(agent).items():
            decoding.check(f"eval.variants.{name}")
            decoding.check_family(agent.model.family, f"eval.variants.{name}")
    if all(agent.model.family == "autoregressive" for agent in agents):
        trainer.check_without_diffusion()
    trainer.check_tree(len(agents), cfg.rollout.turns)
    if trainer.reinforces:
        size = cfg.rollout.group_size
        require(size >= 2, "rollout.group_size", size, "at least 2, to compare samples")
        _check_tree_size(cfg, len(agents))
        if cfg.rollout.turns > 2 and (cfg.rollout.stop_above or 0) > 0:
            raise RlxError(
                f"With rollout.stop_above={cfg.rollout.stop_above}, a branch that succeeds earns no more, "
                "while one that fails goes on earning. Set reward.shift so that the best reward is 0, and "
                "rollout.stop_above a little below 0."
            )
    else:
        because = f"for trainer={trainer.name}, whose epochs sample nothing"
        require(not cfg.rollout.staleness, "rollout.staleness", cfg.rollout.staleness, f"0 {because}")
    if trainer.method in ("dpo", "rlhf"):
        _check_preferences(cfg, len(agents))
    if trainer.value.enabled and len(agents) > 1:
        raise RlxError("A value model serves one agent. Set trainer.value.enabled=false for a team.")
    _check_judge(cfg)


def _check_tree_size(cfg: "Config", agents: int) -> None:
    rollout = cfg.rollout
    joints, size = cfg.joints, 0
    for turn in range(1, rollout.turns + 1):
        size += rollout.tasks * agents * joints**turn
        if size > rollout.max_trajectories:
            raise RlxError(
                f"An epoch could have {size:,} trajectories by turn {turn}: {rollout.tasks} tasks, {agents} "
                f"agent(s), and {joints:,} joint actions at every node. That is more than "
                f"rollout.max_trajectories={rollout.max_trajectories}. Lower rollout.tasks, "
                "rollout.group_size or rollout.turns, or raise that limit."
            )


def _check_preferences(cfg: "Config", agents: int) -> None:
    preferences, key = cfg.trainer.preferences, "trainer.preferences"
    require(cfg.team.joint == "aligned", "team.joint", cfg.team.joint, "aligned for preference training")
    tasks, shards = preferences.tasks, cfg.rollout.shards
    require(tasks is None or tasks >= shards, f"{key}.tasks", tasks, f"at least rollout.shards ({shards})")
    if preferences.comparator == "history":
        lag = cfg.rollout.staleness
        require(
            not lag, "rollout.staleness", lag, "0 with the history comparator, whose rivals must be older"
        )
    if preferences.source == "dataset":
        fits = agents == 1 and cfg.trainer.method == "dpo"
        require(fits, f"{key}.source", "dataset", "rewards, except for one agent under trainer=dpo")
    elif preferences.comparator == "model":
        paths = preferences.comparator_paths
        require(
            len(paths) in (1, agents), f"{key}.comparator_paths", paths, "one model, or one for each agent"
        )


def _check_judge(cfg: "Config") -> None:
    if cfg.reward.process.enabled:
        cfg.trainer.check_process_rewards(cfg.rollout.turns)
    # Even an unused one, since its settings are saved and must hold no key.
    cfg.judge.check("judge")
    # Generated weights make a fit judge only of generated weights.
    if cfg.uses_judge and not (cfg.judge.url or cfg.judge.model.path or cfg.model.path is None):
        raise RlxError(
            "This run needs a judge. Set judge.model.path to a model, or judge.url to an endpoint."
        )


def idle_settings(cfg: "Config") -> list[str]:
    """Notes on settings that were changed and do nothing. They are no error, since a sweep may share them."""
    value, feedback = cfg.trainer.value, cfg.feedback
    idle = {
        "feedback.* and rollout.stop_above do nothing while rollout.turns=1.": cfg.rollout.turns == 1
        and (feedback != type(feedback)() or cfg.rollout.stop_above is not None),
        "trainer.preferences.beta does nothing except under DPO.": cfg.trainer.method != "dpo"
        and cfg.trainer.preferences.beta != type(cfg.trainer.preferences)().beta,
        "trainer.value.* does nothing without a value model.": not value.enabled and value != type(value)(),
        "judge.* does nothing without reward=process or feedback.mode=expert_edits.": not cfg.uses_judge
        and bool(cfg.judge.url or cfg.judge.model.path),
    }
    return [note for note, applies in idle.items() if applies]
