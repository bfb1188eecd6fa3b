"""What can be removed from a run that is not active, and what that frees."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from rlx.config.convert import build
from rlx.config.schema import Config
from rlx.plan import Graph, Stage, Unit, plan, weights_in_reach
from rlx.runs.checkpoints import checkpoint_damage, resume_point
from rlx.runs.directory import Run
from rlx.runs.final import final_is_current
from rlx.runs.manifest import is_published
from rlx.runs.metrics import scores
from rlx.runs.origin import EVALUATIONS, inherited_state, origin_of


def leftovers(run: Run, graph: Graph) -> Iterator[Path]:
    """What killed jobs left behind. Nothing will read it."""
    for pattern in ("", "models/", "epochs/*/", "epochs/*/[!.]*/", "epochs/*/progress/[!.]*/"):
        yield from filter(Path.is_dir, run.path.glob(f"{pattern}.*.draft"))
    settled, pending = resume_point(run), {unit.stage.epoch for unit in run.pending(graph)}
    for epoch in run.epochs():
        if epoch <= settled and epoch not in pending and (run.epoch(epoch) / "progress").is_dir():
            yield run.epoch(epoch) / "progress"
    if settled > 0 and not checkpoint_damage(run.state(settled)):
        yield from filter(is_published, [inherited_state(run), *map(run.state, range(settled))])


def spare_weights(run: Run, cfg: Config, graph: Graph) -> Iterator[Path]:
    """Those that are not the last or the best, and that no resume reads, however far the run is extended."""
    if not (trained := run.trained()):
        return
    settled, score = max(0, resume_point(run)), scores(run, graph, cfg)
    stored = [epoch for epoch in trained if is_published(run.weights(epoch))]
    kept = {unit.stage.weights for unit in run.pending(graph)} | set(range(settled, trained[-1] + 1))
    kept |= weights_in_reach(cfg, settled) | weights_in_reach(cfg, trained[-1])
    # An epoch after the last state may yet be lost, so the best before it stays too.
    for candidates in (list(score), [epoch for epoch in score if epoch <= settled], set(stored) & set(score)):
        kept.add(max(candidates, key=lambda epoch: (score[epoch], epoch), default=None))
    yield from (run.weights(epoch) for epoch in stored if epoch not in kept)
    if final_is_current(run, graph):
        yield from filter(is_published, (run.output(Unit(Stage("merge", epoch))) for epoch in trained[:-1]))


def used_by(others: Iterable[Run]) -> dict[Path, Run]:
    """The folders that these runs read where they lie, having no links of their own to them."""
    used: dict[Path, Run] = {}
    for run in others:
        if run.path.parent.name == EVALUATIONS and not run.pending(plan(build(run.settings()))):
            continue
        used |= {run.model_folder(key): run for key in run.pins.models}
        origin = origin_of(run)
        if origin and origin.state and not (is_published(inherited_state(run)) or run.trained()):
            used[Run(Path(origin.path)).state(origin.epoch)] = run
    return used


def freed_bytes(folders: Iterable[Path]) -> int:
    """A file that is also linked from elsewhere frees nothing."""
    files = [file.lstat() for folder in folders for file in folder.rglob("*") if file.is_file()]
    links = Counter(file.st_ino for file in files)
    return sum({file.st_ino: file.st_size for file in files if links[file.st_ino] >= file.st_nlink}.values())
