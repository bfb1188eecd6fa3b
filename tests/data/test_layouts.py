"""Datasets as the field publishes them, read with no column settings."""

import json

import pytest

from rlx.data.table import refuse_training_on_evaluated
from rlx.errors import RlxError
from rlx.models.config import PromptConfig
from rlx.models.prompts import render_prompt

ASKED = "What is 3 + 4?"
OPTIONS = "Which is prime?\nA. 4\nB. 7\nC. 9\nD. 15"


class NoTemplate:
    chat_template = None


def shown(task):
    return render_prompt(NoTemplate, PromptConfig(format="chatml"), task)


def turn(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize(
    "text",
    [
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n",
        "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\nBe brief.<|eot_id|>"
        "<|start_header_id|>user<|end_header_id|>\n\n{}<|eot_id|><|start_header_id|>assistant<|end_header_id|>",
        "Be brief.<\uff5cUser\uff5c>{}<\uff5cAssistant\uff5c><think>\n",
        "<s>[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\n{} [/INST]",
    ],
)
def test_another_models_chat_template_is_taken_off(data, text):
    for prompt in (text.format(ASKED), [turn("user", text.format(ASKED))]):
        task = data.task({"prompt": prompt, "answer": 7})
        assert (task.messages, task.prefix) == ([turn("system", "Be brief."), turn("user", ASKED)], "")


def test_a_question_about_a_marker_keeps_it(data):
    question = "How many letters has <|im_start|>user?"
    assert data.task({"question": question, "answer": 11}).question == question


def test_only_a_turn_that_ends_a_prompt_starts_the_reply(data):
    chat = [turn("user", ASKED), turn("assistant", "Adding gives")]
    assert shown(data.task({"prompt": chat, "answer": 7})).endswith("assistant\nAdding gives")
    for row in ({"messages": chat}, {"prompt": chat[:1], "completion": chat[1:]}):
        task = data.task(row | {"answer": 7})
        assert "Adding" not in shown(task) and task.solution.startswith("Adding gives")


@pytest.mark.parametrize(
    "row",
    [
        {"choices": ["4", "7", "9", "15"], "answer": 1},
        {"options": ["A)4", "B)7", "C)9", "D)15"], "correct": "B"},
        {"options": "(A) 4 (B) 7 (C) 9 (D) 15", "label": "(b)"},
        {"options": {"A": "4", "B": "7", "C": "9", "D": "15"}, "answer": "7"},
        {"choices": {"text": ["4", "7", "9", "15"], "label": ["1", "2", "3", "4"]}, "answerKey": "2"},
        {"A": 4, "B": 7, "C": 9, "D": 15, "answer": "B"},
        {"a": 4, "b": 7, "c": 9, "d": 15, "answer": "b"},
        {"question": OPTIONS, "options": ["4", "7", "9", "15"], "answer": "B"},
    ],
)
def test_options_are_shown_once_and_the_answer_is_a_letter(data, row):
    task = data.task({"question": "Which is prime?"} | row)
    assert (task.question, task.answer, task.choices) == (OPTIONS, "B", ["4", "7", "9", "15"])


def test_coefficients_are_no_options(data):
    task = data.task({"question": "Find ad - bc.", "a": 1, "b": 2, "c": 3, "d": 8, "answer": 2})
    assert (task.question, task.answer) == ("Find ad - bc.", "2")


def test_a_number_that_is_both_an_index_and_an_option_needs_a_setting(data):
    path = data.write("a.csv", 'question,choices,answer\nLeast?,"[2, 1, 3]",2\n')
    assert "dataset.choice_answers" in data.refusal(path)
    ways = ("index", "index_from_1", "text")
    assert [data.tasks(path, choice_answers=way)[0].answer for way in ways] == ["C", "B", "A"]


@pytest.mark.parametrize("question", ["How many?", "Ann has 7. How many?"])
def test_a_body_is_shown_once(data, question):
    task = data.task({"Body": "Ann has 7.", "Question": question, "Answer": 7})
    assert task.question.split() == ["Ann", "has", "7.", "How", "many?"]


def test_a_list_of_answers_holds_spellings_and_never_parts(data):
    task = data.task({"question": ASKED, "answer": ["7", "7.0"]})
    assert (task.answer, task.spellings) == ("7", ["7.0"])
    assert "several parts" in data.refusal(data.write("a.jsonl", [{"question": "Roots?", "answer": [1, 2]}]))


@pytest.mark.parametrize(
    "row",
    [
        {
            "reward_model": {
                "ground_truth": '{"inputs": ["1\\n2\\n", "3\\n4\\n"], "outputs": ["2\\n", "4\\n"]}'
            }
        },
        {"input_output": {"inputs": [["1", "2"], ["3", "4"]], "outputs": [["2"], ["4"]]}},
        {
            "public_tests": {"input": ["1\n2\n"], "output": ["2\n"]},
            "private_tests": {"input": [], "output": []},
            "generated_tests": {"input": ["3\n4\n"], "output": ["4\n"]},
        },
    ],
)
def test_every_case_of_a_program_is_kept(data, row):
    tests = data.task({"question": "Print the larger."} | row).tests
    assert (tests.inputs, tests.outputs) == (["1\n2\n", "3\n4\n"], ["2\n", "4\n"])


def test_with_a_functions_name_inputs_are_arguments(data):
    cases = {"fn_name": "pair", "inputs": [[1, 2], [3, 4]], "outputs": [[[1, 2]], [[3, 4]]]}
    task = data.task({"question": "Pair them.", "input_output": json.dumps(cases)})
    assert task.tests.calls == task.tests.returns == ["[1, 2]", "[3, 4]"]
    assert "`pair`" in task.question


@pytest.mark.parametrize("typed", [r"\frac{1}{2}", r"2 \times 3", r"\beta", r"$x \neq 1$", r"\sqrt{2}"])
def test_latex_with_one_backslash_names_its_line(data, typed):
    path = data.write(
        "a.jsonl", f'{{"question": "Q", "answer": 1}}\n{{"question": "{typed}", "answer": 1}}\n'
    )
    refusal = data.refusal(path)
    assert "a.jsonl, line 2" in refusal and "Double each backslash" in refusal


@pytest.mark.parametrize(
    "text",
    ["x is\nless than\nparallel", "lo = 0\nmid = 1\nif x:\n\tfrac = 1\n\top = 2", "\\[\nu = \\frac12\n\\]"],
)
def test_real_line_breaks_and_tabs_are_no_latex(data, text):
    assert data.task({"question": text, "answer": 1}).question == text


def test_a_preset_leaves_out_a_rare_bad_row_and_says_so(data):
    empty = {"question": "Q", "answer": ""}
    path = data.write("a.jsonl", [*data.sums(40), empty])
    export = data.export(path, "math")
    assert len(export.train + export.eval) == 40
    assert "Left out 1 bad row" in export.notes and "line 41" in export.notes
    assert "line 41" in data.refusal(path)
    assert "max_bad_share" in data.refusal(data.write("b.jsonl", [*data.sums(4), empty]), "math")


def test_a_template_replaces_the_instruction(data):
    row = {"question": ASKED, "answer": 7, "meta": {"topic": "sums"}}
    task = data.task(row, prompt=r"On {meta.topic}: {question}\nUse \boxed{}.")
    assert (
        shown(task)
        == f"<|im_start|>user\nOn sums: {ASKED}\nUse \\boxed{{}}.<|im_end|>\n<|im_start|>assistant\n"
    )
    path = data.write("a.jsonl", [row])
    assert "{topik}, which is not one of its columns" in data.refusal(path, prompt="{topik} {question}")
    assert "follows a LaTeX command" in data.refusal(path, prompt=r"{question} \boxed{answer}")


def test_a_function_makes_the_prompt_and_is_part_of_the_runs_identity(data):
    code = data.write("ask.py", "def ask(row, word='Add'):\n    return f\"{word} {row.pop('a')}\"\n")
    path = data.write("a.jsonl", [{"a": n, "answer": n} for n in range(3)])
    [task, *_] = data.tasks(path, prompt=f"{code}:ask", prompt_options={"word": "Say"})
    assert (task.question, task.row["a"]) == ("Say 0", 0) and "boxed" not in shown(task)
    assert "dataset.prompt" in data.export(path, prompt=f"{code}:ask").summary.digests


def test_a_benchmark_that_is_not_trained_on_is_evaluated_whole(data):
    path = data.write("a.jsonl", data.sums(50))
    whole, divided = (data.export(path, "math500", trains=trains).summary for trains in (False, True))
    assert (whole.eval, divided.eval, divided.train) == (50, 5, 45)
    refuse_training_on_evaluated(vars(divided), data.folder)
    with pytest.raises(RlxError, match="name=NAME"):
        refuse_training_on_evaluated(vars(whole), data.folder)
