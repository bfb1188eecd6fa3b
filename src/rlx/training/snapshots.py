"""The format of a stopped update's progress, and how earlier formats are read."""

from typing import Any

from rlx.errors import RlxError

Snapshot = dict[str, Any]

# Begins the name of a total that is reported as a mean over tokens.
PER_TOKEN = "token/"
# Begins the name of the number of tokens that such a total leaves out.
UNMEASURED = "unmeasured/"
EMPTY: Snapshot = {
    "format_version": 2,
    # The results of the stage's updates that have ended. The rest concerns the one after them.
    "finished": [],
    "totals": {},
    "values": {},
    # By name and by the index of the example: float32 numbers in base64.
    "scores": {},
    "migrated": False,
}


def current(saved: Snapshot) -> Snapshot:
    """`saved` in today's format. The first had no version, and a layout for each kind of update."""
    if saved.get("format_version") == EMPTY["format_version"]:
        return saved
    finished = EMPTY | {"finished": [[metrics] for metrics in saved.get("finished", [])]}
    match saved:
        case {"snapshot": None}:
            return finished
        case {"snapshot": {"outline": _, "totals": totals, "scores": scores}}:
            own = {"totals": _policy_gradient(totals), "scores": scores}
        case {"snapshot": {"plan": _, "step": steps, "totals": totals}}:
            own = {"totals": totals | {"steps": steps}}
        case {"snapshot": {"steps": list(taken)}}:
            sums = zip(("loss", "grad_norm", "tokens"), map(sum, zip(*taken, strict=True)), strict=True)
            own = {"totals": dict(sums, steps=len(taken))}
        case {"snapshot": {"steps": steps, "loss": _}}:
            # A warm start reports only its last step.
            own = {"totals": {"steps": steps}}
        case _:
            raise RlxError("The saved progress has an unknown format. Use the rlx release that wrote it.")
    return finished | own | {"migrated": True}


def _policy_gradient(totals: dict[str, float]) -> dict[str, float]:
    # The first format's steps measured no entropy.
    renamed = {UNMEASURED + "entropy": totals.get("tokens", 0.0)}
    for key, total in totals.items():
        prefix, slash, name = key.rpartition("/")
        if name in ("kl", "clip_fraction", "capped_fraction", "reference_kl"):
            if total:
                renamed[prefix + slash + PER_TOKEN + name] = total
        # Until the policy has taken a step, the gap is measured afresh.
        elif "gap" not in name or totals.get("steps"):
            renamed[key] = total
    return renamed
