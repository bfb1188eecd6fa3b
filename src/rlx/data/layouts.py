"""The column names under which published datasets keep each part of a task.

To read another dataset as it is, add a name or a layout here. Letter case and the spelling of word breaks do
not matter, and a dot reaches into an object.
"""

from dataclasses import dataclass

# For each part, the first of its names that a row has is used.
USUAL_NAMES = {
    "id": ("query_id", "id", "qid", "task_id"),
    "question": (
        *("messages", "question", "problem", "prompt", "query", "instruction"),
        *("problem_statement", "conversations", "conversation", "text", "input"),
    ),
    # What the question is about, shown before it.
    "context": ("body", "passage", "context", "paragraph", "article", "story"),
    "choices": ("options", "choices", "answer_choices"),
    "answer": (
        *("ground_truth_answer", "final_answer", "answer", "ground_truth", "reward_model.ground_truth"),
        *("gold_answer", "gold", "correct_answer", "expected_answer", "reference_answer", "target", "label"),
        *("verification_info.ground_truth", "answers", "golden_answers"),
    ),
    "solution": (
        *("solution", "canonical_solution", "code", "completion", "response", "output"),
        *("gold_standard_solution", "solutions"),
    ),
    "chosen": ("chosen", "chosen_response", "response_chosen"),
    "rejected": ("rejected", "rejected_response", "response_rejected"),
    "tests": (
        *("test_list", "tests", "test", "test_cases", "unit_tests", "input_output", "test_input"),
        "verification_info.test_cases",
    ),
    "test_output": ("test_output",),
    "entry_point": ("entry_point", "fn_name", "func_name", "metadata.func_name"),
    "setup": ("test_setup_code", "test_imports"),
    "time_limit": ("test_time_limit",),
    "checker": ("checker", "generated_checker"),
    "tolerance": ("float_tolerance", "tolerance"),
    "ignore_case": ("ignore_case",),
    "prefix": ("prefix",),
    "starter_code": ("starter_code",),
    "system": ("system", "system_prompt"),
    # What an `instruction` applies to.
    "input": ("input",),
    "split": ("split",),
}
# In a set of puzzles, these replace the usual names. The question is the puzzle's givens.
PUZZLE_NAMES = {
    "countdown": {
        "question": ("nums", "numbers", "input"),
        "answer": ("target", "output"),
        "solution": ("solution",),
    },
    "sudoku": {"question": ("puzzle", "quizzes"), "answer": ("solution", "solutions"), "solution": ()},
}
# For other parts a blank cell is not made up for by a later name, which may mean something else.
ANY_FILLED = ("id", "context", "tests", "setup", "entry_point")


@dataclass(frozen=True)
class Layout:
    """Names that mean something only beside certain others."""

    # The columns that tell it.
    marks: tuple[str, ...]
    # For some parts, names to try before the usual ones. The first that is filled is used.
    names: dict[str, tuple[str, ...]]
    # The parts that are made of all those columns together.
    joined: tuple[str, ...] = ()


_CHOSEN_OPTION = {
    "answer": (*USUAL_NAMES["answer"], "answer_key", "correct", "correct_option", "answer_index", "cop"),
    "solution": (*USUAL_NAMES["solution"], "rationale"),
}


def _column_for_each_option(pattern: str, letters: str = "abcdefghij", least: int = 2) -> Layout:
    names = tuple(map(pattern.format, letters))
    return Layout(names[:least], {"choices": names, **_CHOSEN_OPTION}, joined=("choices",))


LAYOUTS = (
    # AQuA, MMLU, ARC, AGIEval and their like.
    *(Layout((name,), _CHOSEN_OPTION) for name in USUAL_NAMES["choices"]),
    # C-Eval, CMMLU, MedMCQA and spreadsheets.
    _column_for_each_option("{}", least=4),
    _column_for_each_option("option_{}"),
    _column_for_each_option("choice_{}"),
    _column_for_each_option("op{}", "abcde", least=4),
    # OlympiadBench.
    Layout(
        ("final_answer", "is_multiple_answer"),
        {"tolerance": ("error",), "answer_has_parts": ("is_multiple_answer",)},
    ),
    # CodeContests.
    Layout(
        ("public_tests", "private_tests"),
        {
            "question": (*USUAL_NAMES["question"], "description"),
            "tests": ("public_tests", "private_tests", "generated_tests"),
            "time_limit": ("time_limit",),
        },
        joined=("tests",),
    ),
    # LeetCodeDataset, whose `prompt` is imports.
    Layout(
        ("problem_description", "starter_code", "entry_point", "prompt"),
        {"question": ("problem_description",), "setup": ("prompt",)},
    ),
)

# An assistant's turn at the end of these starts the reply. At the end of any other, it is the whole reply.
PROMPT_COLUMNS = ("prompt",)
# These hold whatever the user's own reward compares with, which need not be an answer that we can read.
OPEN_ANSWER_COLUMNS = ("reward_model.ground_truth",)
# Keys under which an object of tests holds the tests themselves.
TEST_WRAPPERS = ("test_cases", "functional", "assert_case")
