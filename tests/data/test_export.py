"""Splits, the held-out part, and the tables that jobs read."""

import json
from dataclasses import asdict

import numpy as np
import pytest
from needs import ROOT, shared

from rlx.data import table
from rlx.data.mixture import draw_mixture
from rlx.data.table import TaskTable, export_tasks
from rlx.errors import RlxError

NAMED = sorted(path.stem for path in (ROOT / "conf" / "dataset").glob("*.yaml"))


def ids(tasks):
    return [task.id for task in tasks]


GENERATED = ("toy", "countdown", "sudoku", "reasoning_gym")


def questions(tasks):
    return {task.messages[-1]["content"] for task in tasks}


@pytest.mark.parametrize("name", [name for name in NAMED if name not in GENERATED])
def test_every_dataset_serves_alone_and_as_an_evaluation_set(data, name):
    is_code = data.config(name=name).kind in ("code", "function")
    columns = {"test_list": ["assert f() == 1"]} if is_code else {"ground_truth_answer": "1"}
    path = data.write("a.json", json.dumps([{"question": f"Q{n}", **columns} for n in range(20)]))
    alone = data.export(path, name).summary
    is_sliced = name == "coophumaneval"
    assert (alone.train, alone.eval, alone.overlap) == ((4, 16, 0) if is_sliced else (18, 2, 0))
    assert alone.fields == ["tests" if is_code else "answer"]
    paired = data.export(data.write("b.jsonl", data.sums(5)), evaluate_on=data.config(path, name)).summary
    assert (paired.train, paired.eval) == (5, 16 if is_sliced else 20)
    assert list(paired.digests) == ["dataset.path", "eval.dataset.path"]


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"path": None}, "path"),
        ({"train_split": "test[1:2:3]"}, "train_split"),
        ({"eval_split": "test[5]"}, "eval_split"),
        ({"held_out": 1.0}, "held_out"),
        ({"max_held_out": 0}, "max_held_out"),
        ({"kind": "poetry"}, "kind"),
        ({"encoding": "rot13"}, "encoding"),
        ({"delimiter": "::"}, "delimiter"),
        ({"max_row_mb": 0}, "max_row_mb"),
        ({"id_splits": {"test": [2, 1]}}, "id_splits.test"),
        ({"name": "toy", "toy": {"digits": 2}}, "toy.train_tasks"),
    ],
)
def test_an_impossible_setting_is_named_by_its_full_key(data, settings, key):
    with pytest.raises(RlxError, match=f"^eval.dataset.{key}="):
        data.config(**{"name": "gsm8k" if "path" not in settings else "custom", **settings}).check(
            "eval.dataset"
        )


def test_toy(data):
    export = data.export(name="toy", toy={"train_tasks": 2000})
    summary = export.summary
    assert (summary.train, summary.eval, summary.overlap) == (2000, 500, 0)
    assert (summary.kinds, summary.fields, summary.digests) == (["text"], ["answer", "solution"], {})
    for task in export.train + export.eval:
        [question] = questions([task])
        assert len(question) == 8 and question.endswith("=")
        assert task.answer == task.solution == "".join(sorted(question[:7]))
    assert data.export(name="toy", toy={"train_tasks": 1}).eval == export.eval


def test_toy_can_use_every_number(data):
    export = data.export(name="toy", toy={"digits": 2, "train_tasks": 90, "eval_tasks": 10})
    assert questions(export.train + export.eval) == {f"{n:02}=" for n in range(100)}


def test_the_held_out_part_depends_on_the_questions_alone(data):
    rows = data.sums(100)
    first = data.export(data.write("a.jsonl", rows))
    assert (len(first.train), len(first.eval)) == (90, 10)
    copies = [{**row, "question": f" {row['question']}"} for row in rows]
    again = data.export(data.write("b.jsonl", rows[::-1] + copies))
    assert {question.strip() for question in questions(again.eval)} == questions(first.eval)
    assert (len(again.train), len(again.eval), again.summary.overlap) == (180, 20, 0)


def test_the_held_out_part_is_bounded_and_never_empty(data):
    path = data.write("a.jsonl", data.sums(300))
    capped = data.export(path, max_held_out=3)
    assert len(capped.eval) == 3
    assert capped.eval == data.export(path, held_out=0.01).eval
    assert data.export(data.write("b.jsonl", data.sums(2))).summary.eval == 1
    assert "only one distinct question" in data.refusal(data.write("c.jsonl", data.sums(1) * 3))


def test_slices_of_a_lone_file_count_its_rows(data):
    path = data.write("a.jsonl", data.sums(164))
    both = data.export(path, train_split="test[33:163]", eval_split="test[:32]")
    assert (ids(both.train), ids(both.eval)) == (list(range(33, 163)), list(range(32)))
    last = data.export(path, eval_split="[-25%:]")
    assert (ids(last.train), ids(last.eval)) == (list(range(123)), list(range(123, 164)))
    assert data.export(path, train_split="[:10]", eval_split="[7:12]").summary.overlap == 3
    assert "dataset.train_split=train[200:] selects no rows" in data.refusal(path, train_split="train[200:]")


def test_a_smaller_training_slice_keeps_the_held_out_part(data):
    path = data.write("a.jsonl", data.sums(100))
    whole, half = data.export(path), data.export(path, train_split="train[:50]")
    assert half.eval == whole.eval
    assert half.train == [task for task in whole.train if task.id < 50]


def test_mbpp_is_split_by_task_id(data):
    export = data.export(shared("data/mbpp.jsonl"), "mbpp")
    assert (ids(export.train), ids(export.eval)) == (list(range(601, 975)), list(range(11, 511)))
    assert export.summary.fields == ["tests", "solution"]
    chosen = data.export(
        shared("data/mbpp.jsonl"), "mbpp", train_split="test[15:65]", eval_split="validation"
    )
    assert (ids(chosen.train), ids(chosen.eval)) == (list(range(26, 76)), list(range(511, 601)))


def test_an_excerpt_without_training_ids_has_a_part_held_out(data):
    rows = [{"task_id": n, "text": f"Q{n}", "test_list": ["assert f()"]} for n in range(1, 21)]
    summary = data.export(data.write("a.jsonl", rows), "mbpp").summary
    assert (summary.train, summary.eval) == (18, 2)


def test_a_split_column_divides_a_lone_file(data):
    path = data.write("a.jsonl", data.sums(3, split="Train") + data.sums(2, start=3, split="dev"))
    export = data.export(path)
    assert (ids(export.train), ids(export.eval)) == ([0, 1, 2], [3, 4])


def test_overlap_with_a_separate_evaluation_set_is_reported(data):
    held = data.config(data.write("b.csv", "problem\nnew\n 8+1?\n9+1?\n9+1?\n"))
    export = data.export(data.write("a.jsonl", data.sums(10, solution="so")), evaluate_on=held)
    assert (export.summary.overlap, export.summary.kinds) == (3, ["math", "text"])
    assert export.summary.fields == ["solution"]
    assert "3 of the 4 evaluation questions are also in training" in export.notes


def test_errors_in_the_evaluation_set_name_its_key(data):
    path = data.write("a.jsonl", data.sums(3))
    assert data.refusal(path, evaluate_on=data.config("absent.csv")).startswith(
        "eval.dataset.path=absent.csv"
    )
    other = data.config(data.write("b.jsonl", [{"Frage": "Q"}]))
    assert "eval.dataset.columns.question" in data.refusal(path, evaluate_on=other)


def test_the_digest_follows_the_content_and_not_the_path(data):
    def digest(name, count):
        return data.export(data.write(name, data.sums(count))).summary.digests["dataset.path"]

    assert digest("a.jsonl", 5) == digest("elsewhere/b.jsonl", 5) != digest("a.jsonl", 6)


def test_tasks_round_trip_exactly(data):
    rows = [
        {
            "id": 7,
            "question": "é\u2028🙂",
            "answer": "007",
            "extra": {"big": 2**80, "none": None, "x": [1.5]},
        },
        {
            "id": "8",
            "question": "Q",
            "test_input": ["1"],
            "test_output": ["2"],
            "extra": "text",
            "prefix": "p",
        },
    ]
    path = data.write("a.jsonl", rows)
    export = data.export(path, evaluate_on=data.config(path))
    assert export.train == export.eval == data.tasks(path)
    assert [task.row for task in export.train] == rows
    assert json.loads(json.dumps(asdict(export.summary))) == asdict(export.summary)


def test_take_reads_only_the_row_groups_it_needs(data, monkeypatch):
    monkeypatch.setattr(table, "_GROUP_BYTES", 1000)
    cfg = data.config(data.write("a.jsonl", data.sums(200)))
    export_tasks(cfg, cfg, data.folder / "out")
    assert sorted(path.name for path in (data.folder / "out").iterdir()) == ["eval.parquet", "train.parquet"]
    tasks = TaskTable(data.folder / "out" / "train.parquet")
    assert len(tasks) == 200
    assert tasks.take(range(200)) == list(tasks)

    groups, read = [], table._column
    monkeypatch.setattr(table, "_column", lambda file, group: groups.append(group) or read(file, group))
    assert ids(tasks.take([199, 0, 1, 199, 100])) == [199, 0, 1, 199, 100]
    assert len(groups) == 3
    assert tasks.take([]) == []
    for position in (-1, 200):
        with pytest.raises(IndexError):
            tasks.take([position])


def test_further_evaluation_sets_have_their_own_tables_and_overlaps(data):
    def sums(name, count, start):
        return data.config(data.write(f"{name}.jsonl", data.sums(count, start)))

    code = data.config(data.write("code.jsonl", [{"question": "Write f.", "tests": ["assert f() == 1"]}]))
    more = {"near-by": sums("near", 4, 7), "far": sums("far", 5, 20), "code": code}
    summary = export_tasks(sums("train", 10, 0), sums("eval", 2, 20), data.folder / "out", more)
    assert (summary.train, summary.eval, summary.overlap) == (10, 2, 0)
    assert {name: (each.count, each.overlap, each.fields) for name, each in summary.more.items()} == {
        "near-by": (4, 3, ["answer"]),
        "far": (5, 0, ["answer"]),
        "code": (1, 0, ["tests"]),
    }
    assert (summary.kinds, summary.fields) == (["function", "math"], [])
    near = TaskTable(data.folder / "out" / "eval-near-by.parquet")
    assert [task.answer for task in near] == ["8", "9", "10", "11"]
    assert "3 of the 4 evaluation questions of near-by" in "\n".join(summary.notes)
    assert "eval.datasets.far.path" in summary.digests
    with pytest.raises(RlxError, match=r"eval\.datasets"):
        export_tasks(more["far"], None, data.folder / "out", {"../up": code})


def test_a_mixture_gives_each_set_its_share_and_repeats_no_task_in_an_epoch():
    epochs = [draw_mixture(np.arange(130), [100, 30], [19, 1], 10, seed=0, epoch=n) for n in range(1, 21)]
    for large, small in epochs:
        assert len({*large, *small}) == 10 and all(large < 100) and all(small >= 100)
    assert sum(len(small) for _, small in epochs) == pytest.approx(10, abs=1)
    first_pass = np.concatenate([large for large, _ in epochs[:10]])
    assert len(set(first_pass)) == len(first_pass)
