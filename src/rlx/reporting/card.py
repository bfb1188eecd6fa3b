"""The model card of an exported model."""

import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from rlx.config.identity import affects_results
from rlx.config.schema import Config
from rlx.config.sources import sources
from rlx.config.team import Agent
from rlx.hub import is_hub_id
from rlx.reporting.comparison import Summary
from rlx.reporting.settings import flat_settings, shown
from rlx.reporting.text import visible
from rlx.runs.origin import origin_of
from rlx.runs.usage import USAGE, usage_in


def card(summary: Summary, epoch: int, agent: Agent, chosen_as_best: bool) -> str:
    run, cfg, settings = summary.run, summary.cfg, summary.settings
    key = sources(cfg)[agent.name].key
    base = settings.get(key) or settings.get("model.path")
    datasets = [
        each.path for each in (cfg.dataset, *cfg.datasets.values()) if each.path and is_hub_id(each.path)
    ]
    header = {"base_model": base if base and is_hub_id(base) else None, "datasets": datasets}
    header = {name: value for name, value in header.items() if value} | {"tags": ["rlx"]}
    start = _code(base) if base else "generated weights"
    if revision := run.pins.models.get(key, {}).get("revision"):
        start += f" (commit {_code(revision)})"
    code = run.record.get("code", {})
    lines = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---\n",
        f"# {_code(run.name)}, epoch {epoch}\n",
        f"This model was trained with rlx from {start}, by {_code(cfg.trainer.name)} on "
        f"{', '.join(_code(each.name) for each in (cfg.dataset, *cfg.datasets.values()))}. "
        f"These are the weights of epoch {epoch}, with seed {cfg.seed}.",
        *(
            [f"It is the agent {_code(agent.name)} of a team, and the scores are the team's."]
            * bool(agent.folder)
        ),
        *([f"Its run was {visible(str(origin))}."] if (origin := origin_of(run)) else []),
        *(["Its LoRA adapters are merged into the weights."] * bool(cfg.trainer.lora.rank and epoch)),
        "\n## Use\n",
        '```python\nimport rlx\n\nprint(rlx.load_policy("PATH").chat("Your question"))\n```\n',
        f"`{USAGE}` holds the prompt format and the decoding that this uses.",
        *_caveats(summary, agent),
        "\n## Scores\n",
        *_scores(summary, epoch, chosen_as_best),
        "\n## Training\n",
        "These settings differ from rlx's defaults. A local file is named without its folder.\n",
        "| Setting | Value |\n|---|---|",
        *(f"| {_code(name)} | {_code(value)} |" for name, value in _changed(summary).items()),
        "\nIt began under " + ", ".join(f"{k} {v}" for k, v in code.get("packages", {}).items() if v) + ".",
    ]
    return "\n".join(lines) + "\n"


def _caveats(summary: Summary, agent: Agent) -> Iterator[str]:
    if usage_in(summary.run, summary.cfg, agent).decoding.has_own_strategy:
        yield "The run's own decoding strategy is not included. `low_confidence_static` takes its place."
    if summary.cfg.dataset.prompt:
        yield "The run's prompts were made by `dataset.prompt`. Write your questions in the same way."


def _scores(summary: Summary, epoch: int, chosen_as_best: bool) -> Iterator[str]:
    rows = []
    for label, scores in summary.evaluations.items():
        by_epoch = {score.epoch: score for score in scores}
        if epoch in by_epoch:
            rows.append(f"| {_code(label)} | {by_epoch.get(0, '')} | {by_epoch[epoch]} |")
    if not rows:
        yield "These weights were not evaluated."
        return
    name = (summary.cfg.eval.dataset or summary.cfg.dataset).name
    yield f"Accuracy is in per cent ± one standard error, on {_code(name)} unless a row names a set.\n"
    yield from ("| Evaluation | At epoch 0 | These weights |\n|---|---|---|", *rows, "")
    if chosen_as_best:
        yield summary.choice_of_best
    yield from (f"{visible(note)}." for note in summary.caveats)


def _changed(summary: Summary) -> dict[str, object]:
    defaults = flat_settings(Config())
    return {
        key: value
        for key, value in summary.settings.items()
        if affects_results(key) and not key.endswith(".contents") and value != defaults.get(key)
    }


def _code(value: object) -> str:
    """As a code span that no text can break out of, and with no folder of the user's."""
    text = re.sub(r"(?<![^\s\"'=\[])~?/[^\"']*", lambda path: Path(path[0]).name, shown(value))
    text = visible(text).replace("\n", "\\n").replace("|", "\\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text or not text else f"`{text}`"
