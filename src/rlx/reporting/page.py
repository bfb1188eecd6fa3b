"""A comparison as one HTML page, which needs no other file, no script and no network."""

import logging
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup
from tokenizers import Tokenizer

from rlx.errors import RlxError
from rlx.reporting import charts
from rlx.reporting.comparison import MOMENTS, Comparison, Summary
from rlx.reporting.samples import Sample, caption, highlights
from rlx.reporting.seeds import Study
from rlx.reporting.settings import shown
from rlx.reporting.text import visible
from rlx.reporting.tokens import Piece, open_tokenizer, pieces
from rlx.runs.manifest import damage
from rlx.trajectory import Trajectory

log = logging.getLogger(__name__)

_TASKS = 4


@dataclass(frozen=True)
class Reply:
    agent: str
    trajectory: Trajectory
    # Empty for an autoregressive model.
    pieces: list[Piece]


Gallery = dict[str, list[tuple[Sample, list[Reply]]]]


def page(comparison: Comparison, study: Study | None = None) -> str:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else visible(str(value)),
    )
    templates.filters |= {"shown": shown}
    # What each line of the curves stands for.
    lines = [(comparison.label(run), [run]) for run in comparison.runs]
    lines = [(study.label(row), row.runs) for row in study.rows] if study else lines
    templates.globals |= {"study": study, "labels": [label for label, _ in lines]}
    templates.globals["curves"] = list(charts.curves([runs for _, runs in lines]))
    return templates.get_template("page.html").render(
        comparison=comparison, moments=MOMENTS, charts=charts, caption=caption, gallery=_gallery
    )


def _gallery(summary: Summary) -> Gallery:
    try:
        return _read_gallery(summary)
    except RlxError as error:
        log.warning("The samples of %s are left out: %s", summary.run.name, error)
        return {f"The samples cannot be shown: {error}": []}


def _read_gallery(summary: Summary) -> Gallery:
    agents = summary.cfg.agents()
    prepared = summary.run.path / "prepare"

    @cache
    def tokenizer(name: str) -> Tokenizer:
        if problem := damage(prepared, suffix=".json"):
            raise RlxError(f"{problem}.")
        return open_tokenizer(prepared / "tokenizers" / name)

    def reply(sample: Sample, item: Trajectory) -> Reply:
        agent = agents[item.agent]
        # A rival may be another model, with another tokenizer.
        if not agent.model.family.is_diffusion or sample.purpose == "rival":
            return Reply(agent.name, item, [])
        size = (
            summary.cfg.eval_decodings(agent)[item.variant] if item.variant else agent.decoding
        ).block_size
        start = agent.model.family.prompt_in_first_block(len(item.prompt_ids), size)
        return Reply(agent.name, item, pieces(tokenizer(agent.name), item.completion, size, start))

    return {
        heading: [(sample, [reply(sample, item) for item in sample.trajectories]) for sample in samples]
        for heading, samples in highlights(summary.run, _TASKS).items()
    }
