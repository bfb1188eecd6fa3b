"""Makes generated weights, and finds the tasks whose prompts fit the model."""

import logging
import shutil
from collections.abc import Sequence

from rlx.errors import RlxError
from rlx.models.prompts import encode_prompt
from rlx.models.tokenizer import load_tokenizer
from rlx.plan import Unit
from rlx.runs.metrics import METRICS
from rlx.runs.publish import publishing, write_json
from rlx.seeds import derive_seed
from rlx.stages.context import Context
from rlx.stages.tasks import DROPPED

log = logging.getLogger(__name__)


def prepare(ctx: Context, units: Sequence[Unit]) -> None:
    if ctx.world.leads:
        _prepare(ctx, *units)


def _prepare(ctx: Context, unit: Unit) -> None:
    model = ctx.cfg.model
    with publishing(ctx.run.output(unit)) as draft:
        if model.path is None:
            from rlx.models.tiny import make_tiny_model

            source = draft / "model"
            source.mkdir()
            make_tiny_model(model, source, derive_seed(ctx.cfg.seed, "model"))
        else:
            source = ctx.starting_model()
        # The run's own copy, so that it can continue after the starting model is gone.
        (draft / "tokenizer").mkdir()
        for file in source.iterdir():
            if file.suffix in (".json", ".txt", ".jinja", ".model") and not file.name.startswith("_"):
                shutil.copyfile(file, draft / "tokenizer" / file.name)
        tokenizer = load_tokenizer(draft / "tokenizer")

        dropped: dict[str, list[int]] = {}
        metrics: dict[str, int] = {}
        for split in ("train", "eval") if ctx.cfg.eval_decodings() else ("train",):
            table = ctx.tables[split]
            lengths = (len(encode_prompt(tokenizer, model.prompt, task)) for task in table)
            dropped[split] = [
                index for index, length in enumerate(lengths) if length > model.max_prompt_tokens
            ]
            kept = len(table) - len(dropped[split])
            if not kept:
                raise RlxError(
                    f"All {len(table)} {split} prompts are longer than model.max_prompt_tokens="
                    f"{model.max_prompt_tokens}. Raise it."
                )
            log.info(
                "%d %s tasks; %d more were dropped for over-long prompts.", kept, split, len(dropped[split])
            )
            metrics |= {f"data/{split}_tasks": kept, f"data/{split}_dropped": len(dropped[split])}
        write_json(draft / DROPPED, dropped)
        write_json(draft / METRICS, metrics)
