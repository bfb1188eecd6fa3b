"""One grade from those of a reward's terms."""

import json
from collections.abc import Sequence
from typing import Any

from rlx.data.task import Kind
from rlx.rewards.attempt import Attempt
from rlx.rewards.config import RewardConfig, Term, reward_for
from rlx.seeds import derive_seed
from rlx.trajectory import Grade, Verdict


def detail_of(grade: Grade) -> dict[str, Any]:
    return json.loads(grade.detail or "{}")


def is_skipped(grade: Grade) -> bool:
    """Whether a function written for TRL declined to grade it."""
    return grade.verdict == "grader_error" and "skipped" in detail_of(grade)


def add_up(cfg: RewardConfig, terms: Sequence[Term], attempt: Attempt, parts: Sequence[Grade]) -> Grade:
    """`parts` has a grade for each term, the main one first."""
    main = parts[0]
    weighted = [term.weight * part.reward for term, part in zip(terms, parts, strict=True)]
    # What is left to a completion that forfeits its reward. It must not escape its penalties so.
    total, penalties = sum(weighted), sum(min(each, 0.0) for each in weighted)
    correct = main.correct if cfg.name == "code_levels" else main.reward >= cfg.correct_at
    verdict: Verdict = "passed" if correct else "wrong" if main.verdict == "passed" else main.verdict
    detail = detail_of(main)
    if is_skipped(main):
        correct, verdict, detail = False, "wrong", {}
    # With a term unknown the sum is unknown, and that term may have been a penalty.
    counted = [part for part in parts if not is_skipped(part)] or parts
    unfinished = [part for part in counted if part.verdict == "grader_error"] or [
        part for part in counted if part.verdict == "timeout" and part.reward == 0
    ]
    if unfinished:
        total, correct, verdict, detail = penalties, False, unfinished[0].verdict, detail_of(unfinished[0])
    if len(parts) > 1:
        detail["components"] = _components(terms, parts, attempt.task.kind)
        detail["terms"] = [
            {"name": term.reward.rpartition(":")[2], "weight": term.weight, "reward": part.reward}
            for term, part in zip(terms, parts, strict=True)
        ]
    if attempt.truncated and cfg.zero_truncated:
        total = penalties
    if cfg.jitter and terms[0].is_built_in:
        texts = [member.text for member in attempt.team] or [attempt.text]
        total += cfg.jitter * derive_seed("jitter", attempt.task.id, *texts) / 2**63
    if attempt.truncated:
        total -= cfg.truncation_penalty
    return Grade(
        reward=cfg.scale * total + cfg.shift,
        correct=correct,
        verdict=verdict,
        answer=main.answer,
        detail=json.dumps(detail) if detail else None,
    )


def _components(terms: Sequence[Term], parts: Sequence[Grade], kind: Kind) -> dict[str, float]:
    """Each term's value before its weight, and then the terms' own parts."""
    names: list[str] = []
    for term in terms:
        name = reward_for(term, kind).rpartition(":")[2]
        names.append(f"{name}_{len(names) + 1}" if name in names else name)
    graded = {name: part for name, part in zip(names, parts, strict=True) if part.verdict != "grader_error"}
    found = {name: part.reward for name, part in graded.items()}
    for term_name, part in graded.items():
        for name, value in detail_of(part).get("components", {}).items():
            found[f"{term_name}.{name}" if name in found or name in names else name] = value
    return found
