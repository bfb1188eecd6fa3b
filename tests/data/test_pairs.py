"""Preference pairs, as text and as chat messages."""

import json

import pytest


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


ASKED, GOOD, BAD = user("Sky?"), assistant("Blue."), assistant("Green.")
EARLIER = [{"role": "system", "content": "Be brief."}, user("Hi"), assistant("Hello")]


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"prompt": "Sky?", "chosen": "Blue.", "rejected": "Green."}, [ASKED]),
        ({"Question": "Sky?", "Chosen Response": "Blue.", "Rejected Response": "Green."}, [ASKED]),
        ({"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]}, [ASKED]),
        ({"prompt": [*EARLIER, ASKED], "chosen": GOOD, "rejected": BAD}, [*EARLIER, ASKED]),
        ({"chosen": [*EARLIER, ASKED, GOOD], "rejected": [*EARLIER, ASKED, BAD]}, [*EARLIER, ASKED]),
        ({"prompt": "Sky?", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}, [ASKED]),
        ({"messages": [ASKED, GOOD], "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}, [ASKED]),
        ({"prompt": EARLIER, "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}, [*EARLIER, ASKED]),
        ({"prompt": [*EARLIER, ASKED], "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}, [*EARLIER, ASKED]),
        (
            {"prompt": [ASKED], "chosen": [*EARLIER, ASKED, GOOD], "rejected": [*EARLIER, ASKED, BAD]},
            [*EARLIER, ASKED],
        ),
        ({"chosen": json.dumps([ASKED, GOOD]), "rejected": repr([ASKED, BAD])}, [ASKED]),
    ],
)
def test_forms_of_a_pair(data, row, messages):
    task = data.task(row)
    assert (task.messages, task.chosen, task.rejected, task.kind) == (messages, "Blue.", "Green.", "text")


@pytest.mark.parametrize(
    ("chosen", "rejected", "expected"),
    [
        ("The sky is blue.", "The sky is black.", ("The sky is", " blue.", " black.")),
        ("It is so", "It is so not", ("It is", " so", " so not")),
        ("天是蓝的", "天是绿的", ("天是", "蓝的", "绿的")),
    ],
)
def test_without_a_question_the_shared_words_are_the_prompt(data, chosen, rejected, expected):
    task = data.task({"chosen": chosen, "rejected": rejected})
    assert (task.question, task.chosen, task.rejected) == expected


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "Sky?", "chosen": "Blue.", "rejected": ""}, "'rejected' is empty"),
        ({"chosen": [ASKED, GOOD], "rejected": [user("Sea?"), BAD]}, "differ before their last replies"),
        ({"chosen": [ASKED], "rejected": [ASKED, BAD]}, "must end with the assistant's reply"),
        ({"chosen": "Blue.", "rejected": "Green."}, "do not begin with the same prompt"),
        ({"prompt": "Sky?", "chosen": "\ud800", "rejected": "Green."}, "half of a character"),
    ],
)
def test_a_broken_pair_is_refused(data, row, cause):
    assert cause in data.refusal(data.write("pairs.jsonl", [row]))


def test_pairs_reach_the_table_from_columns_of_any_name(data):
    path = data.write("pairs.csv", "prompt,good,bad\n" + "".join(f"Q{n},00{n},no\n" for n in range(10)))
    export = data.export(path, columns={"chosen": "good", "rejected": "bad"})
    assert export.summary.fields == ["chosen", "rejected"]
    assert all((task.chosen, task.rejected) == (f"00{task.id}", "no") for task in export.train)
    assert len(export.train) == 9


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "chosen;rejected\nSky is blue;Sky is red\n"),
        ("a.json", '{"data": [{"chosen": "Sky is blue", "rejected": "Sky is red"}]}'),
    ],
)
def test_a_table_of_pairs_needs_no_question_column(data, name, content):
    [task] = data.tasks(data.write(name, content))
    assert (task.question, task.chosen) == ("Sky is", " blue")


def test_a_lone_column_is_no_pair_and_a_missing_pair_shows_in_the_summary(data):
    assert data.task({"question": "1+1?", "answer": "2", "rejected": "no"}).rejected is None
    rows = [*data.sums(10, chosen="a", rejected="b"), *data.sums(10, start=10)]
    assert data.export(data.write("mixed.jsonl", rows)).summary.fields == ["answer"]
