"""A comparison as one HTML page, which needs no other file, no script and no network."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from rlx.reporting import charts
from rlx.reporting.comparison import MOMENTS, Comparison, Summary
from rlx.reporting.samples import Sample, caption, highlights
from rlx.reporting.settings import shown
from rlx.reporting.text import visible
from rlx.reporting.tokens import Piece, open_tokenizer, pieces
from rlx.trajectory import Trajectory

_TASKS = 4


@dataclass(frozen=True)
class Reply:
    agent: str
    trajectory: Trajectory
    # Empty for an autoregressive model.
    pieces: list[Piece]


def page(comparison: Comparison) -> str:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else visible(str(value)),
    )
    templates.filters |= {"shown": shown}
    return templates.get_template("page.html").render(
        comparison=comparison, moments=MOMENTS, charts=charts, caption=caption, gallery=_gallery
    )


def _gallery(summary: Summary) -> dict[str, list[tuple[Sample, list[Reply]]]]:
    agents = summary.cfg.agents()
    tokenizer = cache(lambda name: open_tokenizer(summary.run.path / "prepare" / "tokenizers" / name))

    def reply(sample: Sample, item: Trajectory) -> Reply:
        agent = agents[item.agent]
        # A rival may be another model, with another tokenizer.
        if agent.model.family == "autoregressive" or sample.purpose == "rival":
            return Reply(agent.name, item, [])
        size = (
            summary.cfg.eval_decodings(agent)[item.variant] if item.variant else agent.decoding
        ).block_size
        start = len(item.prompt_ids) % size if agent.model.family == "block_diffusion" else 0
        return Reply(agent.name, item, pieces(tokenizer(agent.name), item.completion, size, start))

    return {
        heading: [(sample, [reply(sample, item) for item in sample.action]) for sample in samples]
        for heading, samples in highlights(summary.run, _TASKS).items()
    }
