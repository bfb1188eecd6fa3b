"""What a row's columns become."""

import json
import re

import pytest
from needs import shared

from rlx.data.task import CodeTests
from rlx.errors import RlxError

ASSERTS = ["assert add(1, 2) == 3", "assert add(2, 2) == 4", "assert add(0, 0) == 0"]
CHECK = "def check(candidate):\n    assert candidate(1) == 2\n"
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "1+1?"}]


def asked(task):
    return task.messages[-1]["content"]


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({"question": "Q", "ground_truth_answer": "1/2"}, "1/2"),
        ({"problem": "Q", "answer": 0}, "0"),
        ({"Prompt": "Q", "groundTruth": " 007 "}, "007"),
        ({"query": "Q", "answer": ["12"]}, "12"),
        ({"input": "Q", "output": "12"}, "12"),
        ({"question": "Q", "answer": "So 2*500=<<2*500=1000>>1000\n#### 1,000"}, "1000"),
        ({"question": "Q", "answer": "1,000"}, "1,000"),
        ({"question": "Q", "answer": r"\boxed{1}, \boxed{2}"}, r"\boxed{1}, \boxed{2}"),
        ({"problem": "Q", "solution": r"Not \boxed{1} but $\boxed{\{\frac{1}{2}}$."}, r"\{\frac{1}{2}"),
        ({"problem": "Q", "solution": r"It is $\boxed 2$."}, "2"),
        ({"prompt": [{"role": "user", "content": "Q"}], "reward_model": {"ground_truth": "4"}}, "4"),
    ],
)
def test_the_usual_maths_columns(data, row, answer):
    task = data.task(row)
    assert (task.kind, task.messages, task.answer) == ("math", [{"role": "user", "content": "Q"}], answer)
    assert task.row == row


def test_a_maths_solution_ends_in_a_box(data):
    task = data.task({"question": "Q", "answer": "So 2*9=<<2*9=18>>18\n#### 18"})
    assert task.solution == "So 2*9=18\nThe answer is \\boxed{18}."
    assert data.task({"question": "Q", "answer": "18"}).solution is None


def test_questions_alone_are_text_tasks(data):
    task = data.task({"prompt": "Write a poem.", "response": "Roses are red", "length": 3})
    assert (task.kind, task.answer, task.solution, task.row["length"]) == ("text", None, "Roses are red", 3)


def test_an_instruction_keeps_its_input(data):
    assert asked(data.task({"instruction": "Add one.", "input": "41", "output": "42"})) == "Add one.\n\n41"


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT},
        {"messages": json.dumps(CHAT)},
        {"messages": repr(CHAT)},
        {"conversations": [{"from": "system", "value": "Be brief."}, {"from": "Human", "value": "1+1?"}]},
        {"system": "Be brief.", "prompt": [{"role": "user", "content": [{"type": "text", "text": "1+1?"}]}]},
        {"system_prompt": "Be brief.", "question": "1+1?"},
    ],
)
def test_chat_forms(data, row):
    assert data.task(row).messages == CHAT


def test_a_final_reply_is_the_solution_and_never_part_of_the_prompt(data):
    task = data.task({"messages": [*CHAT, {"role": "assistant", "content": r"It is \boxed{2}."}]})
    assert (task.messages, task.answer, task.solution) == (CHAT, "2", r"It is \boxed{2}.")


def test_settings_override_columns_and_kind(data):
    row = {"question": "no", "answer": "no", "Frage": "Q", "meta": {"gold": "a #### b"}, "id": 5, "key": "k"}
    task = data.task(row, kind="text", columns={"question": "frage", "answer": "meta.gold", "id": "key"})
    assert (task.id, task.kind, asked(task), task.answer) == ("k", "text", "Q", "a #### b")
    task = data.task({"question": "Q", "answer": [1, 2], "id": 5}, columns={"answer": "", "id": ""})
    assert (task.id, task.answer, task.row["answer"]) == (0, None, [1, 2])


def test_ids_follow_the_contract(data):
    ids = [
        {"task_id": 9, "qid": 8, "id": 7, "query_id": "q"},
        {"task_id": 9, "id": 0},
        {},
        {"id": None, "qid": 7.0},
    ]
    tasks = data.tasks(data.write("a.jsonl", [{"question": "Q", **columns} for columns in ids]))
    assert [task.id for task in tasks] == ["q", 0, 2, 7]


def test_duplicate_ids_are_refused_with_both_places(data):
    path = data.write("a.jsonl", [{"question": "Q", "id": value} for value in (7, 8, "7")])
    assert re.search(r"line 3: duplicate id '7', first used at .*a.jsonl, line 1", data.refusal(path))


@pytest.mark.parametrize("tests", [ASSERTS, json.dumps(ASSERTS), repr(ASSERTS), "\n".join(ASSERTS)])
def test_an_assert_list_shows_only_its_first_assert(data, tests):
    task = data.task({"text": "Add.", "test_list": tests, "test_setup_code": "x = 1", "code": "a\r\nb"})
    assert (task.kind, task.tests) == ("function", CodeTests(asserts=ASSERTS, setup="x = 1"))
    assert [test in asked(task) for test in ASSERTS] == [True, False, False]
    assert task.solution == "```python\na\nb\n```"


def test_one_assert_always_stays_hidden(data):
    assert ASSERTS[2] not in asked(data.task({"text": "Add.", "tests": ASSERTS}, shown_tests=9))
    row = {"text": "Add.", "tests": ["assert set(add([1], [2])) == {1, 2}"]}
    assert asked(data.task(row)) == "Add.\nName the function `add`."


def test_a_question_that_names_its_function_is_left_alone(data):
    assert asked(data.task({"question": "Write add(a, b).", "tests": ASSERTS})) == "Write add(a, b)."


def test_the_dllm_rl_code_forms(data):
    blank = {"test_list": [], "test_input": [], "test_output": []}
    rows = [
        {**blank, "question": "Add.", "test_method": "function", "test_list": ASSERTS, "prefix": "def add("},
        {
            **blank,
            "question": "Echo.",
            "test_input": ["1\n", ""],
            "test_output": [1, ""],
            "test_time_limit": 2,
        },
    ]
    function, stdio = data.tasks(data.write("LiveBench.json", json.dumps(rows)), "livebench")
    assert (function.kind, asked(function), function.prefix) == ("function", "Add.", "def add(")
    assert (stdio.kind, stdio.tests) == (
        "stdio",
        CodeTests(inputs=["1\n", ""], outputs=["1", ""], time_limit=2),
    )


@pytest.mark.parametrize(
    "columns",
    [
        {"test_cases": [{"input": "1", "output": "2"}]},
        {"input_output": '{"inputs": ["1"], "outputs": ["2"]}'},
        {"test_input": '["1"]', "test_output": '["2"]'},
        {"test_input": "1", "test_output": "2"},
    ],
)
def test_other_stdin_forms(data, columns):
    assert data.task({"question": "Q", **columns}).tests == CodeTests(inputs=["1"], outputs=["2"])


def test_starter_code_gets_the_typing_names_that_it_does_not_import(data):
    task = data.task({"question": "Q", "test_list": ASSERTS, "starter_code": "def add(a: List[int], b):"})
    assert task.tests.setup == "from typing import List"


def test_a_check_function_with_and_without_a_starter(data):
    starter = 'def up(n):\n    """Add one."""\n'
    task = data.task({"prompt": starter, "test": CHECK, "entry_point": "up", "solution": "    return n + 1"})
    assert (task.tests, task.prefix) == (CodeTests(check=CHECK, entry_point="up", starter=starter), "")
    assert starter in asked(task)
    assert task.solution == f"```python\n{starter}    return n + 1\n```"
    task = data.task({"prompt": "Add one.", "test": CHECK, "entry_point": "up"})
    assert (task.tests.starter, asked(task)) == ("", "Add one.\nName the function `up`.")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"Frage": "Q"}, "columns are Frage"),
        ({"question": " ", "answer": 1}, "'question' is empty"),
        ({"question": "Q", "answer": float("nan"), "label": 1}, "'answer' is empty"),
        ({"question": "Q", "answer": ["1", "2"]}, "must be one text or number"),
        ({"messages": CHAT[:1]}, "must end with a user's question"),
        ({"messages": [{"role": "robot", "content": "Q"}]}, "needs a content and a role"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "other than text"),
        # Each of these would let every program pass.
        ({"question": "Q", "test_list": []}, "'test_list' is empty"),
        ({"question": "Q", "test_list": "[]"}, "holds no asserts"),
        ({"question": "Q", "test_list": ["add(1, 2) == 3"]}, "asserts nothing"),
        ({"question": "Q", "test_list": ["assert (add(1, 2) == 3, 'no')"]}, "always true"),
        ({"question": "Q", "tests": "def test_add():\n    assert add(1, 2) == 3"}, "never calls it"),
        ({"question": "Q", "tests": "assert f(0)\ndef test_more():\n    assert f(1)"}, "never calls it"),
        ({"question": "Q", "tests": CHECK}, "calls none"),
        ({"question": "Q", "test": CHECK}, "entry_point"),
        # And these would fail every program.
        ({"question": "Q", "test_list": ["assert add(1,"]}, "not valid Python"),
        ({"question": "Q", "test_list": "['assert a()' 'assert b()']"}, "NumPy array"),
        ({"question": "Q", "test_input": ["1", "2"], "test_output": ["1"]}, "2 inputs but 1 outputs"),
        ({"question": "Q", "test_input": ["1"]}, "no outputs"),
        ({"question": "Q", "test_input": "[1, 2]", "test_output": "[2, 1]"}, "one case or several"),
        ({"question": "Q", "input_output": {"fn_name": "f", "inputs": [1], "outputs": [1]}}, "arguments"),
        ({"question": "Q", "tests": ASSERTS, "test_time_limit": 0}, "seconds above 0"),
    ],
)
def test_a_row_that_makes_no_task_is_refused(data, row, cause):
    with pytest.raises(RlxError, match=f"row.jsonl, line 1: .*{re.escape(cause)}"):
        data.task(row)


def test_a_named_dataset_refuses_a_file_of_another_kind(data):
    assert "has no tests" in data.refusal(data.write("a.jsonl", data.sums(3)), "mbpp")
    assert "has no answer" in data.refusal(data.write("b.jsonl", [{"text": "Q", "tests": ASSERTS}]), "gsm8k")


def test_a_mistyped_column_setting_is_refused(data):
    message = data.refusal(data.write("a.jsonl", data.sums(3)), columns={"answer": "anser"})
    assert "dataset.columns.answer=anser is not one of its columns (question, answer)" in message


@pytest.mark.parametrize("line", [1, 3])
def test_one_row_without_an_answer_is_named(data, line):
    rows = data.sums(3)
    del rows[line - 1]["answer"]
    assert f"line {line}: it has no answer" in data.refusal(data.write("a.jsonl", rows))


def test_bad_rows_can_be_left_out_and_keep_their_positions(data):
    path = data.write("a.csv", "question,answer\na,1\nb,\nc,3\n")
    assert "dataset.skip_bad_rows=true" in data.refusal(path)
    assert [task.id for task in data.tasks(path, skip_bad_rows=True)] == [0, 2]
    assert re.search("Left out 1 bad row .*line 3", data.export(path, skip_bad_rows=True).notes)


def test_notes_say_what_was_read_and_what_looks_wrong(data):
    notes = data.export(data.write("a.csv", "Problem;Gold;choices\na;1,000;x\nb;0,5;y\nc;2-Jan;z\n")).notes
    assert "math tasks, with question from 'Problem', answer from 'Gold'" in notes
    assert "does not see 'choices'" in notes
    assert re.search("Check 2 answers.*'0,5' at .*line 3", notes)


def test_every_mbpp_question_shows_its_function_and_hides_a_test(data):
    tasks = data.tasks(shared("data/mbpp.jsonl"), "mbpp")
    assert [task.id for task in tasks] == list(range(1, 975))
    for task in tasks:
        assert asked(task).startswith(task.row["text"].rstrip())
        assert asked(task).endswith("\n" + task.tests.asserts[0])
        assert asked(task).count("\nassert") == 1
    assert [task.id for task in tasks if task.tests.setup] == [367, 927]


def test_humaneval(data):
    tasks = data.tasks(shared("data/HumanEval.jsonl.gz"), "humaneval")
    assert [task.id for task in tasks] == [f"HumanEval/{n}" for n in range(164)]
    for task in tasks:
        row = task.row
        assert task.tests == CodeTests(
            check=row["test"], entry_point=row["entry_point"], starter=row["prompt"]
        )
        assert row["prompt"].strip() in asked(task)
        assert (row["prompt"] + row["canonical_solution"]).strip() in task.solution


def test_gsm8k(data):
    tasks = data.tasks(shared("data/gsm8k-test.jsonl"), "gsm8k")
    assert len(tasks) == 1319
    for task in tasks:
        assert int(task.answer) == int(task.row["answer"].split("####")[1].replace(",", ""))
        assert task.solution.endswith(f"\\boxed{{{task.answer}}}.") and "<<" not in task.solution


def test_math500_answers_are_kept_and_are_also_found_in_the_solutions(data):
    tasks = data.tasks(shared("data/math500.jsonl"), "math500")
    assert [task.answer for task in tasks] == [task.row["answer"].strip() for task in tasks]
    unanswered = [{"problem": task.row["problem"], "solution": task.row["solution"]} for task in tasks]
    derived = data.tasks(data.write("math.jsonl", unanswered), "math")
    assert [task.answer for task in derived] == [task.answer for task in tasks]
