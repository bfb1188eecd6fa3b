"""When a run should finish, going by its recent epochs."""

from contextlib import suppress

from rlx.plan import Stage, Unit
from rlx.runs.launch import Launch
from rlx.runs.manifest import DamagedFile, read_manifest
from rlx.runs.timing import spans

_RECENT_EPOCHS = 20


def expected_finish(launch: Launch) -> float | None:
    """Seconds since 1970. None until this launch has trained twice, since resources may have changed."""
    run = launch.run
    ended = {}
    for epoch in run.trained()[-_RECENT_EPOCHS - 1 :]:
        # The other epochs give the pace as well.
        with suppress(DamagedFile):
            published = read_manifest(run.output(Unit(Stage("train", epoch)))).published
            if published >= launch.record["started"]:
                ended[epoch] = published
    if len(ended) < 2:
        return None
    first, last = min(ended), max(ended)
    # From one epoch's end to the next's, so queueing and evaluations on the way are counted.
    pace = (ended[last] - ended[first]) / (last - first)
    return ended[last] + pace * (launch.cfg.epochs - last) + _last_evaluation_s(launch)


def _last_evaluation_s(launch: Launch) -> float:
    """It follows the last epoch, and should take as long as the latest one did."""
    done = [stage for stage in launch.graph.evaluations if all(map(launch.run.published, stage.units))]
    stages = [
        each for each in launch.graph.stages if each.evaluates and done and each.epoch == done[-1].epoch
    ]
    found = [span for stage in stages for span in spans(launch.run, stage)]
    return max(span.ended for span in found) - min(span.ready for span in found) if found else 0.0
