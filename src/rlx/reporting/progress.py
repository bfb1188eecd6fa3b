"""How far the running stages have got, from what their ranks last recorded."""

import time
from collections.abc import Sequence

from rlx.meter import Count
from rlx.plan import Stage
from rlx.reporting.text import duration
from rlx.runs.activity import Activity, activities
from rlx.runs.launch import Launch
from rlx.tree import grouped

# An older record is that of a rank that was killed. This allows for NFS's caches, and for clocks that differ.
_FRESH_S = 120
# Every rank takes part in each of these. Of anything else, each has its own share.
_COLLECTIVE = ("steps", "micro-batches")


def progress(launch: Launch) -> dict[Stage, str]:
    """Such as "96 of 512 sequences, 3.2 a second"."""
    live = [each for each in activities(launch) if not each.stopped and each.updated > time.time() - _FRESH_S]
    by_stage = grouped(live, lambda each: Stage(each.stage, each.epoch))
    return {stage: text for stage, ranks in by_stage.items() if (text := _describe(ranks))}


def _describe(ranks: Sequence[Activity]) -> str:
    parts = []
    for what in dict.fromkeys(what for rank in ranks for what in rank.counts):
        found = [(Count(**rank.counts[what]), rank.updated) for rank in ranks if what in rank.counts]
        if what in _COLLECTIVE:
            found = [max(found, key=lambda pair: pair[1])]
        done = sum(count.skipped + count.done for count, _ in found)
        totals = [count.total for count, _ in found if count.total is not None]
        rate = sum(count.done / max(at - count.started, 1e-3) for count, at in found)
        of = f" of {sum(totals):,}" if len(totals) == len(found) else ""
        parts.append(f"{done:,}{of} {what}{_speed(rate)}")
    return "; ".join(parts)


def _speed(rate: float) -> str:
    if rate >= 1:
        return f", {rate:,.{int(rate < 10)}f} a second"
    return f", {duration(1 / rate)} each" if rate else ""
