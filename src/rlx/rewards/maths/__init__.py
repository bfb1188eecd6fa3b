"""The maths reward: the final boxed answer against the task's, by math-verify with its near misses closed."""

from collections.abc import Sequence

from rlx.rewards.maths.boxes import FinalAnswer, final_answer
from rlx.rewards.maths.chains import contradicts_itself
from rlx.rewards.maths.choices import options_in, same_choice
from rlx.rewards.maths.equivalence import is_equivalent
from rlx.rewards.maths.labels import without_asked_quantity
from rlx.rewards.maths.units import mark_unit, read_scale
from rlx.rewards.reasoning import reply_of
from rlx.trajectory import Grade

__all__ = ["grade_math", "is_equivalent", "last_boxed"]


def grade_math(
    text: str,
    expected: str,
    *,
    spellings: Sequence[str] = (),
    question: str = "",
    choices: Sequence[str] = (),
    tolerance: float | None = None,
    prompt: str = "",
) -> Grade:
    """The keywords are the task's fields, and the rendered `prompt`, which may have opened the reasoning."""
    if not expected.strip():
        raise ValueError("the task's answer is empty")
    answer = final_answer(reply_of(text, prompt))
    if answer is None:
        return Grade(reward=0.0, correct=False, verdict="no_answer")
    options = dict(zip("ABCDEFGHIJKLMNOPQRSTUVWXYZ", choices, strict=False)) or options_in(question)

    def matches(given: str, wanted: str) -> bool:
        if (verdict := same_choice(given, wanted, options)) is not None:
            return verdict
        if "=" not in wanted and not contradicts_itself(given):
            given = without_asked_quantity(given, question)
        task = f"{question} {wanted}"
        given, wanted = (read_scale(mark_unit(side, question), task) for side in (given, wanted))
        return is_equivalent(given, wanted, tolerance)

    def is_right(answer: FinalAnswer, wanted: str) -> bool:
        # Boxes that all say the same are no list.
        repeats = len(answer.boxes) > 1 and all(matches(box, wanted) for box in answer.boxes)
        return repeats or matches(answer.latex, wanted)

    correct = any(is_right(answer, last_boxed(each) or each) for each in (expected, *spellings))
    return Grade(
        reward=float(correct), correct=correct, verdict="passed" if correct else "wrong", answer=answer.latex
    )


def last_boxed(text: str) -> str | None:
    answer = final_answer(text)
    return answer.latex if answer else None
