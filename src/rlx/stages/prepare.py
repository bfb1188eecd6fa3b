"""Makes generated and adapted weights, and finds the tasks whose prompts fit the models."""

import logging
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from rlx.config.sources import VALUE, Source
from rlx.errors import RlxError
from rlx.models.adapter import base_of
from rlx.models.prompts import encode_prompt
from rlx.models.tokenizer import Tokenizer, load_tokenizer, require_same_vocabulary
from rlx.plan import Unit
from rlx.runs.metrics import METRICS
from rlx.runs.publish import write_json
from rlx.seeds import derive_seed
from rlx.stages.context import Context
from rlx.stages.tasks import DROPPED, as_seen_by, table_name

log = logging.getLogger(__name__)


def prepare(ctx: Context, units: Sequence[Unit]) -> None:
    if ctx.world.leads:
        _prepare(ctx, *units)


def _prepare(ctx: Context, unit: Unit) -> None:
    cfg = ctx.cfg
    with ctx.publishing(unit) as draft:
        for role, source in ctx.sources.items():
            folder = _make(ctx, source, draft / "models" / role) if source.is_made else ctx.pinned(source.key)
            _copy_tokenizer(folder, draft / "tokenizers" / role)
        tokenizers = {agent.name: load_tokenizer(draft / "tokenizers" / agent.name) for agent in ctx.agents}
        if VALUE in ctx.sources:
            require_same_vocabulary(draft / "tokenizers" / ctx.agents[0].name, draft / "tokenizers" / VALUE)

        evaluated = [table_name(True, name) for name in (None, *cfg.eval.datasets) if cfg.variants()]
        dropped = {table: _too_long(ctx, table, tokenizers) for table in ("train", *evaluated)}
        metrics: dict[str, int] = {}
        for table, positions in dropped.items():
            kept = len(ctx.table(table)) - len(positions)
            if not kept:
                raise RlxError(
                    f"All {len(positions)} {table} prompts are longer than model.max_prompt_tokens="
                    f"{cfg.model.max_prompt_tokens}. Raise it."
                )
            log.info("%d %s tasks; %d more were dropped for over-long prompts.", kept, table, len(positions))
            metrics |= {f"data/{table}_tasks": kept, f"data/{table}_dropped": len(positions)}
        write_json(draft / DROPPED, dropped)
        write_json(draft / METRICS, metrics)


def _make(ctx: Context, source: Source, folder: Path) -> Path:
    from rlx.models.adapt import adapt_model
    from rlx.models.tiny import make_tiny_model

    model, seed = source.model, derive_seed(ctx.cfg.seed, "model")
    folder.mkdir(parents=True)
    with TemporaryDirectory() as scratch:
        original = ctx.pinned(source.key) if model.path else Path(scratch) if model.adapts else folder
        if not model.path:
            make_tiny_model(model, original, seed)
        if model.adapts:
            adapt_model(original, folder, model, seed, block_size=source.block_size)
    return folder


def _copy_tokenizer(source: Path, folder: Path) -> None:
    """The run's own copy, so that it can continue after the starting model is gone."""
    folder.mkdir(parents=True)
    for file in base_of(source).iterdir():
        if file.suffix in (".json", ".txt", ".jinja", ".model") and not file.name.startswith("_"):
            shutil.copyfile(file, folder / file.name)


def _too_long(ctx: Context, table: str, tokenizers: Mapping[str, Tokenizer]) -> list[int]:
    return [
        position
        for position, task in enumerate(ctx.table(table))
        if any(
            len(
                encode_prompt(tokenizers[agent.name], agent.model.prompt, as_seen_by(agent, ctx.agents, task))
            )
            > agent.model.max_prompt_tokens
            for agent in ctx.agents
        )
    ]
