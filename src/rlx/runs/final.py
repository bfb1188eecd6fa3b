"""The trained model, in final/."""

import shutil
from contextlib import suppress
from pathlib import Path

from rlx.config.schema import Config
from rlx.errors import RlxError
from rlx.plan import Graph, Unit
from rlx.runs.directory import Run
from rlx.runs.manifest import damage, read_manifest
from rlx.runs.models import link_files
from rlx.runs.origin import evaluated_run
from rlx.runs.publish import discard, hidden_beside, publishing


def final_is_whole(run: Run) -> bool:
    """Its other files are the user's to edit. A later evaluation needs none."""
    return bool(evaluated_run(run)) or not damage(run.final, suffix=".safetensors")


def final_is_current(run: Run, graph: Graph) -> bool:
    """False while the run is being extended, when final/ still holds the model that it ended with before."""
    maker = _maker(graph)
    if evaluated_run(run) or not (final_is_whole(run) and run.published(maker)):
        return False
    final, made = read_manifest(run.final), read_manifest(run.output(maker))
    # Early releases recorded no inputs.
    return final.inputs == {maker.path: made.id} if final.inputs else final.published >= made.published


def publish_final(run: Run, cfg: Config, graph: Graph) -> None:
    if evaluated_run(run):
        # Its links would keep a pruned epoch on the disk.
        discard(run.kept_models)
        return
    if final_is_current(run, graph):
        return
    maker = _maker(graph)
    outputs = {"merge": run.output(maker), "train": run.weights(maker.stage.epoch), "prepare": None}
    latest = outputs[maker.stage.name]
    if latest and (problem := damage(latest)):
        raise RlxError(f"{problem}.")
    inputs = {maker.path: read_manifest(run.output(maker)).id}
    trash = hidden_beside(run.final)
    with publishing(run.final, inputs, last=lambda _: _retire(run, trash)) as draft:
        for agent in cfg.agents():
            source = latest / agent.folder if latest else run.source(cfg, agent.name)
            # A checkpoint's subfolders are other models, but those of a merge belong to this one.
            files = source.rglob("*") if maker.stage.name == "merge" else source.iterdir()
            link_files(source, draft / agent.folder, filter(Path.is_file, files))
    shutil.rmtree(trash, ignore_errors=True)


def _maker(graph: Graph) -> Unit:
    return Unit([graph.stages[0], *graph.named("train"), *graph.named("merge")][-1])


def _retire(run: Run, trash: Path) -> None:
    # Runs that were started from an early release's final/ have no links to it, and still need it.
    needed = final_is_whole(run) and not read_manifest(run.final).inputs and not run.old_final.exists()
    with suppress(FileNotFoundError):
        run.final.rename(run.old_final if needed else trash)
