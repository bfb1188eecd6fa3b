"""`rlx check`: what the model will see and how it will be graded. It makes no run, and loads no weights."""

import logging
import tempfile
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import median

from rlx.config.compose import compose
from rlx.config.schema import Config
from rlx.config.site import restore_secrets
from rlx.config.team import Agent
from rlx.config.user_files import read_user_files, with_absolute_files
from rlx.data.table import DataSummary
from rlx.data.task import Task
from rlx.errors import RlxError, require
from rlx.hub import is_hub_id
from rlx.launchers.fit import check_data
from rlx.launchers.preflight import Preflight, check_settings
from rlx.launchers.start import launch_environment
from rlx.launchers.trials import (
    Prompts,
    TaskSet,
    check_rewards,
    tiny_tokenizer,
    try_episode,
    try_methods,
    used_sets,
    uses_reward,
)
from rlx.models.source import locate
from rlx.models.tokenizer import Tokenizer, load_tokenizer
from rlx.reporting.text import visible
from rlx.rewards.trial import audit_reward

log = logging.getLogger(__name__)

# Of a longer prompt, only this many characters from each end are printed.
_ENDS = 1500
_LISTED = 10


def check(overrides: list[str], show: int = 2, rows: int = 20) -> None:
    require(show >= 0, "--show", show, "0 or more")
    require(rows >= 1, "--rows", rows, "at least 1")
    restore_secrets(cfg := compose(overrides))
    check_settings(cfg)
    cfg, problems = with_absolute_files(cfg), []
    with tempfile.TemporaryDirectory(prefix="rlx-") as scratch, launch_environment(cfg):
        files = read_user_files(cfg)
        try_methods(cfg, files.plugins)
        folder, data = Preflight(Path(scratch)).export(cfg, files)
        _print_data(data)
        check_data(cfg, data, folder)
        sets, agents = used_sets(cfg, asdict(data), folder), cfg.agents()
        real = {agent.name: _tokenizer(agent) for agent in agents}
        team = [Prompts(each, agents, real[each.name] or tiny_tokenizer(each.model)) for each in agents]
        for each in sets:
            problems += _print_prompts(cfg, each, team, show, in_tokens=None not in real.values())
        if played := try_episode(cfg, files.plugins, sets):
            _section(
                "Environment", ["Whatever its `reset` returns takes the place of these prompts.", *played]
            )
        if uses_reward(cfg):
            notes = check_rewards(cfg, files.rewards, asdict(data), folder)
            problems += _print_grading(cfg, files.rewards, sets, team, rows, notes)
    if problems:
        print("\nProblems", *(f"  - {visible(problem)}" for problem in problems), sep="\n", flush=True)
        raise RlxError(f"The check found {len(problems)} problem{'s' * (len(problems) > 1)}.")
    print("\nThe check found no problems.")


def _tokenizer(agent: Agent) -> Tokenizer | None:
    """None if it cannot be fetched, since the data and the reward can be checked without it."""
    if not (path := agent.model.path):
        return tiny_tokenizer(agent.model)
    try:
        folder, _ = locate(path, agent.model.revision, weights=False)
    except RlxError as error:
        if not is_hub_id(path):
            raise
        log.warning("%s\nSo lengths are in characters, and the chat format may not be the model's.", error)
        return None
    return load_tokenizer(folder)


def _print_data(data: DataSummary) -> None:
    _section("Data", data.notes)
    if data.dropped_count:
        listed = [str(row) for row in data.dropped[:_LISTED]]
        more = [f"... and {left:,} more."] if (left := data.dropped_count - len(listed)) else []
        _section(f"Rows left out: {data.dropped_count:,}", [*listed, *more])


def _print_prompts(
    cfg: Config, tasks: TaskSet, team: Sequence[Prompts], show: int, in_tokens: bool
) -> list[str]:
    """Returns the problems."""
    unit, lines, too_long = "tokens" if in_tokens else "characters", [], dict[int, str | int]()

    def length(prompts: Prompts, task: Task) -> int:
        return len(prompts.ids(task) if in_tokens else prompts.text(task))

    for prompts in team:
        limit, lengths = prompts.agent.model.max_prompt_tokens, []
        for place, task in zip(tasks.rows, tasks, strict=True):
            lengths.append(length(prompts, task))
            if in_tokens and lengths[-1] > limit:
                too_long[place] = task.id
        lines.append(
            f"Lengths{_whose(prompts)}: shortest {min(lengths):,}, median {median(lengths):,.0f}, longest "
            f"{max(lengths):,} {unit}. {prompts.agent.key}model.max_prompt_tokens is {limit:,}."
        )
    if too_long:
        ids = ", ".join(map(str, list(too_long.values())[:_LISTED])) + ", ..." * (len(too_long) > _LISTED)
        lines.append(f"Too long, and so dropped: {len(too_long):,} of {len(tasks.rows):,} (rows {ids}).")
    _section(f"Prompts for {_title(cfg, tasks)}", lines)
    for task in tasks.spread(show):
        for prompts in team:
            answer = "" if task.answer is None else f", answer {task.answer[:80]!r}"
            print(visible(f"\n  Row {task.id}{_whose(prompts)}, {length(prompts, task):,} {unit}{answer}:"))
            print(
                textwrap.indent(visible(_shortened(prompts.text(task))), "  | ", lambda line: True).rstrip()
            )
    if len(too_long) == len(tasks.rows):
        return [f"Every prompt for {_title(cfg, tasks)} is too long. Raise model.max_prompt_tokens."]
    return []


def _print_grading(
    cfg: Config,
    sources: Mapping[str, str],
    sets: Sequence[TaskSet],
    team: Sequence[Prompts],
    rows: int,
    notes: Sequence[str],
) -> list[str]:
    """Returns the problems."""
    problems, said, agents = [], dict.fromkeys(notes), [prompts.agent.name for prompts in team]
    for each in sets:
        reward, tasks = cfg.named_rewards()[each.reward], each.spread(rows)
        audit = audit_reward(reward, sources, tasks, agents=agents, shown=team[-1].shown)
        said |= dict.fromkeys(audit.notes)
        examples = [
            f"  {sample.kind:<10} reward {sample.grade.reward:<6.3g} {sample.grade.verdict:<12} "
            f"{_shortened(sample.completion, 30)!r}"
            for sample in audit.samples
            if sample.task is tasks[0]
        ]
        title = f"Grades of {len(tasks):,} rows for {_title(cfg, each)}, under {each.reward}={reward.name}"
        _section(title, [*audit.summary, f"For example, row {tasks[0].id}:", *examples])
        problems += [f"For {_title(cfg, each)}: {problem}" for problem in audit.problems]
    if said:
        _section("How the reward runs", list(said))
    return problems


def _section(title: str, lines: Sequence[str]) -> None:
    print(f"\n{visible(title)}", *(f"  {visible(line)}" for line in lines), sep="\n", flush=True)


def _title(cfg: Config, tasks: TaskSet) -> str:
    main = (tasks.evaluates and cfg.eval.dataset) or cfg.dataset
    return f"{'evaluation' if tasks.evaluates else 'training'} on {tasks.name or main.name}"


def _whose(prompts: Prompts) -> str:
    return f" for {prompts.agent.name}" if len(prompts.team) > 1 else ""


def _shortened(text: str, ends: int = _ENDS) -> str:
    if len(text) <= 3 * ends:
        return text
    return f"{text[:ends]} [{len(text) - 2 * ends:,} more characters] {text[-ends:]}"
