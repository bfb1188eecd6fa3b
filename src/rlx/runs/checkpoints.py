"""Which checkpoints stay, and where a run resumes from."""

import logging
from collections.abc import Callable
from pathlib import Path

from rlx.config.schema import Config
from rlx.errors import RlxError
from rlx.plan import Graph, Stage, Unit, weights_in_reach
from rlx.runs.directory import Run
from rlx.runs.manifest import damage, is_published, read_manifest, read_object
from rlx.runs.metrics import scores
from rlx.runs.publish import clear_drafts, discard

log = logging.getLogger(__name__)

# In a train stage's output. It tells a state that has gone missing from one that was never saved.
CHECKPOINT = "_checkpoint.json"
# A resume may run on a login node, so it reads only the ends of a larger checkpoint's files. The ranks that
# load it read the rest.
_READ_WHOLE_BYTES = 1e9


def _train(epoch: int) -> Unit:
    return Unit(Stage("train", epoch))


def checkpoint_damage(folder: Path) -> str | None:
    return damage(folder, budget=_READ_WHOLE_BYTES)


def resume_point(run: Run, passed_over: Callable[[str], None] = lambda problem: None) -> int:
    """The last epoch that training can continue from, or -1."""
    damaged = None
    for epoch in reversed(run.trained()):
        if any(not checkpoint_damage(part) for part in run.saved_parts(_train(epoch + 1))):
            return epoch
        # The warm start hands on no optimiser state.
        needed = [run.weights(epoch), run.state(epoch)] if epoch else [run.weights(0)]
        record = run.output(_train(epoch)) / CHECKPOINT
        if epoch == 0 or is_published(run.state(epoch)) or read_object(record, ["with_state"])["with_state"]:
            problem = next(filter(None, map(checkpoint_damage, needed)), None)
            if not problem and not (damaged and epoch == 0):
                return epoch
            # Only the newest state is kept, so older ones are missing as a matter of course.
            if problem and (not damaged or is_published(run.state(epoch))):
                passed_over(problem)
            damaged = damaged or problem
    if damaged:
        raise RlxError(
            f"{damaged}, and there is no earlier checkpoint to go back to. Restore the file, "
            f"or start a new run with model.path set to a whole weights folder in {run.path / 'epochs'}."
        )
    return -1


def rewind(run: Run, graph: Graph) -> None:
    """Go back to the last optimiser state, and drop what came from anything lost. Nothing may be running."""
    problems: list[str] = []
    settled = resume_point(run, problems.append)
    for problem in problems:
        log.warning("%s. Going back to the checkpoint of epoch %d.", problem, settled)
    for epoch in reversed(run.epochs()):
        if epoch > settled:
            if run.published(_train(epoch)):
                log.warning("Epoch %d will be trained again: it has no whole optimiser state.", epoch)
            # The stage's own output goes first, because it is what vouches for the other two.
            for folder in (run.output(_train(epoch)), run.state(epoch), run.weights(epoch)):
                discard(folder)
        for parent in _output_parents(run, epoch):
            clear_drafts(parent)
    for parent in (run.path, run.kept_models):
        clear_drafts(parent)
    while _discard_damaged_inputs(run, graph):
        pass
    for epoch in run.epochs():
        while epoch > settled and _discard_orphans(run, epoch):
            pass


def _output_parents(run: Run, epoch: int) -> list[Path]:
    """The folders that hold an epoch's outputs, shards and saved parts."""
    folder = run.epoch(epoch)
    inside = [*folder.glob("[!.]*"), *folder.glob("progress/[!.]*")]
    return [folder, *(each for each in inside if not is_published(each))]


def _discard_damaged_inputs(run: Run, graph: Graph) -> bool:
    """What can be made again is not worth stopping for."""
    pending = run.pending(graph)
    found = False
    for unit in dict.fromkeys(source for waiting in pending for source in waiting.inputs):
        if (
            unit.stage.name != "train"
            and run.published(unit)
            and (problem := checkpoint_damage(run.output(unit)))
        ):
            log.warning("%s. It will be made again.", problem)
            discard(run.output(unit))
            found = True
    for part in (part for unit in pending for part in run.saved_parts(unit)):
        if problem := checkpoint_damage(part):
            log.warning("%s. It will be made again.", problem)
            discard(part)
    return found


def _discard_orphans(run: Run, epoch: int) -> bool:
    """Drop the epoch's outputs whose inputs are gone, or have been made again."""
    found = False
    for folder in (path for parent in _output_parents(run, epoch) for path in parent.glob("[!.]*")):
        if not is_published(folder):
            continue
        for path, recorded in read_manifest(folder).inputs.items():
            if not is_published(run.path / path) or read_manifest(run.path / path).id != recorded:
                discard(folder)
                found = True
                break
    return found


def prune(run: Run, cfg: Config, graph: Graph) -> None:
    """Remove the checkpoints that neither `checkpoint.keep`, a pending stage nor a resume needs."""
    trained = run.trained()
    states = [epoch for epoch in trained if is_published(run.state(epoch))]
    stored = [epoch for epoch in trained if is_published(run.weights(epoch))]
    if not states or damage(run.state(states[-1])) or damage(run.weights(states[-1])):
        return
    keep = cfg.checkpoint.keep
    # Pending work is read before the scores, so that an evaluation ending now is in one or the other.
    kept = {unit.stage.weights for unit in run.pending(graph)} | set(trained[-keep.last :])
    kept |= weights_in_reach(cfg, states[-1]) | weights_in_reach(cfg, trained[-1])
    kept |= {epoch for epoch in trained if keep.every and epoch % keep.every == 0}
    if keep.best and set(stored) - kept:
        score = scores(run, graph, cfg)
        ranked = sorted(score, key=lambda epoch: (score[epoch], epoch), reverse=True)
        # An epoch after the last state may yet be lost, so the best before it stay too.
        kept |= {*ranked[: keep.best], *[epoch for epoch in ranked if epoch <= states[-1]][: keep.best]}
    for epoch in states[:-1]:
        discard(run.state(epoch))
    for epoch in set(stored) - kept:
        discard(run.weights(epoch))
    fitted = [epoch for epoch in trained if epoch <= states[-1] and is_published(run.reward_weights(epoch))]
    for epoch in fitted[:-1]:
        discard(run.reward_weights(epoch))
    for epoch in trained[:-1] if cfg.trainer.lora.rank else ():
        discard(run.output(Unit(Stage("merge", epoch))))
