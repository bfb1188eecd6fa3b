"""Refuses settings that are each possible, but cannot work together."""

from typing import TYPE_CHECKING

from rlx.config.changes import require_label
from rlx.config.team import METRIC_GROUPS
from rlx.errors import RlxError, require
from rlx.plugins import is_reference
from rlx.training.config import sampler_logprobs_need

if TYPE_CHECKING:
    from rlx.config.schema import Config


def check_combinations(cfg: "Config") -> None:
    agents, trainer = cfg.agents(), cfg.trainer
    for agent in agents:
        agent.model.check(f"{agent.key}model")
        agent.decoding.check(f"{agent.key}decoding")
        agent.model.family.check_decoding(agent.decoding, f"{agent.key}decoding")
        own = cfg.team.trainer_for(agent.name, trainer)
        own.check(f"{agent.key}trainer")
        own.check_family(agent.model.family)
        own.check_decoding(agent.model.family, agent.decoding, f"{agent.key}decoding")
        own.for_family(agent.model.family).check_old_logprobs(
            agent.model.family, agent.decoding, stale=cfg.rollout.staleness > 0
        )
        if own.reuses_sampler_logprobs and agent.model.family.runs_on_vllm and cfg.engine.name != "rlx":
            raise sampler_logprobs_need("engine.name=rlx, since vLLM computes with other kernels")
        if not any(each.model.family.is_diffusion for each in agents):
            own.check_without_diffusion()
        for name, decoding in cfg.eval_decodings(agent).items():
            decoding.check(f"eval.variants.{name}")
            agent.model.family.check_decoding(decoding, f"eval.variants.{name}")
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
    if trainer.has_teacher:
        _check_teacher(cfg, len(agents))
    if cfg.environment.enabled:
        _check_environment(cfg, len(agents))
    if cfg.rollout.refills:
        _check_refills(cfg, len(agents))
    if cfg.eval.patience:
        require(cfg.variants(), "eval.patience", cfg.eval.patience, "null in a run that evaluates nothing")
    _check_judge(cfg)
    _check_mixture(cfg)


def _check_refills(cfg: "Config", agents: int) -> None:
    trainer = cfg.trainer
    for applies, what in (
        (trainer.method != "rl", f"trainer={trainer.name}"),
        (agents > 1, "a team"),
        (cfg.rollout.turns > 1 or cfg.environment.enabled, "several turns"),
        (cfg.reward.process.enabled, "reward=process"),
    ):
        if applies:
            raise RlxError(
                f"rollout.refills needs a group's rewards as soon as it is sampled, for one agent's RL, and "
                f"cannot be used with {what}. Remove it."
            )
    if not trainer.drop_constant_groups and (trainer.min_group_accuracy, trainer.max_group_accuracy) == (
        0,
        1,
    ):
        raise RlxError(
            f"rollout.refills replaces the groups that are dropped, and trainer={trainer.name} drops none. "
            "Set trainer.drop_constant_groups=true."
        )


def _check_teacher(cfg: "Config", agents: int) -> None:
    if agents > 1:
        raise RlxError(
            "A teacher serves one agent. Choose a trainer for one, or remove trainer.teacher.path."
        )
    # Generated weights make a fit teacher only of generated weights that have learnt nothing.
    if not cfg.trainer.teacher.path and (cfg.model.path or cfg.warm_start.steps):
        raise RlxError(
            f"trainer={cfg.trainer.name} needs a teacher. Set trainer.teacher.path to a hub id or a folder, "
            "of the student's family and with its tokenizer."
        )


def _check_environment(cfg: "Config", agents: int) -> None:
    environment, rollout = cfg.environment, cfg.rollout
    for applies, what, remedy in (
        (agents > 1, "a team", "Choose a trainer for one agent"),
        (rollout.turns > 1, f"rollout.turns={rollout.turns}", "Set environment.max_turns instead"),
        (cfg.reward.process.enabled, "reward=process", "Choose another reward"),
        (cfg.trainer.method not in ("rl", "sft"), f"trainer={cfg.trainer.name}", "Choose an RL trainer"),
    ):
        if applies:
            raise RlxError(f"environment={environment.name} cannot be used with {what}. {remedy}.")
    if cfg.trainer.discount != 1:
        raise RlxError("An episode's return is the plain sum of its rewards. Remove trainer.discount.")
    reply, most = cfg.decoding.max_new_tokens, environment.max_tokens
    require(most > reply, "environment.max_tokens", most, f"more than decoding.max_new_tokens ({reply})")
    if (size := rollout.tasks * rollout.group_size * environment.max_turns) > rollout.max_trajectories:
        raise RlxError(
            f"An epoch could have {size:,} turns, which is more than rollout.max_trajectories="
            f"{rollout.max_trajectories}. Lower rollout.tasks, rollout.group_size or environment.max_turns, "
            "or raise that limit."
        )


def _check_mixture(cfg: "Config") -> None:
    # A set's name stands in its metrics' names, as these do.
    agents = [agent.name for agent in cfg.agents()]
    taken = sorted({cfg.dataset.name, *agents, *cfg.eval.variants, *METRIC_GROUPS})
    for name, dataset in cfg.datasets.items():
        require_label("datasets", name)
        require(name not in taken, "datasets", name, f"a name other than {', '.join(taken)}")
        dataset.check(f"datasets.{name}")
    for name, reward in cfg.rewards.items():
        sets = ", ".join(cfg.eval_sets()) or "there are none"
        require(name in cfg.eval_sets(), "rewards", name, f"a name in datasets or eval.datasets ({sets})")
        reward.check(f"rewards.{name}")
        if reward.process.enabled:
            raise RlxError(
                f"rewards.{name} cannot be a process reward. Use reward=process, which judges all sets."
            )


def _check_tree_size(cfg: "Config", agents: int) -> None:
    rollout = cfg.rollout
    joints, size = cfg.joints, 0
    for turn in range(1, rollout.turns + 1):
        size += rollout.tasks * (1 + rollout.refills) * agents * joints**turn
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
            not lag, "rollout.staleness", lag, "0 with the history comparator, whose weights must be older"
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
    trainer = cfg.trainer
    decays = trainer.schedule in ("linear", "cosine")
    end = trainer.warmup_epochs + (trainer.decay_epochs or 0)
    idle = {
        "trainer.decay_epochs does nothing unless trainer.schedule is linear or cosine.": not decays
        and trainer.decay_epochs is not None,
        f"The rate is 0 after epoch {end}, so later epochs learn nothing. See trainer.min_lr_ratio.": decays
        and not trainer.min_lr_ratio
        and cfg.epochs > end,
        f"trainer.teacher.path does nothing under trainer.loss={trainer.loss}.": trainer.has_teacher
        and not (trainer.loss == "distill" or is_reference(trainer.loss)),
        "trainer.reference_kl_coef does nothing with your own loss, which replaces the KL terms.": (
            is_reference(trainer.loss) and trainer.needs_reference and not trainer.penalises_returns
        ),
        "feedback.* and rollout.stop_above do nothing while rollout.turns=1.": cfg.rollout.turns == 1
        and (feedback != type(feedback)() or cfg.rollout.stop_above is not None),
        "trainer.preferences.beta does nothing except under DPO.": cfg.trainer.method != "dpo"
        and cfg.trainer.preferences.beta != type(cfg.trainer.preferences)().beta,
        "trainer.value.* does nothing without a value model.": not value.enabled and value != type(value)(),
        "judge.* does nothing without reward=process or feedback.mode=expert_edits.": not cfg.uses_judge
        and bool(cfg.judge.url or cfg.judge.model.path),
    }
    return [note for note, applies in idle.items() if applies]
