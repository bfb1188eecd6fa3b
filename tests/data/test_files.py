"""A file as people save it gives the same tasks as a clean one, or says what is wrong and where."""

import csv
import datetime
import decimal
import gzip
import io
import json
import subprocess
import sys

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rlx.data import records
from rlx.data.records import read_json_lines
from rlx.errors import RlxError

PAIRS = [("Zoë's code, please?", "007"), ('Half of "one";\nin lowest terms?', "1/2"), ("2-5?", "-3")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("question", "answer"), **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **options).writerows([header, *PAIRS])
    return text.getvalue()


def arrow_bytes(write, arrow_table):
    sink = io.BytesIO()
    write(arrow_table, sink)
    return sink.getvalue()


PARQUET = arrow_bytes(pq.write_table, pa.Table.from_pylist(ROWS))

SAME = {
    "clean.jsonl": LINES,
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "utf16-unmarked.jsonl": LINES.encode("utf-16-be"),
    "utf32.jsonl": LINES.encode("utf-32"),
    "crlf.jsonl": LINES.replace("\n", "\r\n"),
    "cr.jsonl": LINES.replace("\n", "\r"),
    "blank-rows.jsonl": "\n \n" + LINES.replace("\n", '\n\n{}\n{"question": "", "answer": null}\n'),
    "joined.jsonl": LINES.replace("\n", "\n\ufeff"),
    "upper.JSONL": LINES.replace('"question"', '"Question "').replace('"answer"', '"ANSWER"'),
    "mixed-types.jsonl": LINES.replace('"-3"', "-3"),
    "zipped.jsonl.gz": gzip.compress(LINES.encode()),
    "zipped-unnamed.jsonl": gzip.compress(LINES.encode()),
    "lines.json": LINES,
    "no-suffix": LINES,
    "array.json": json.dumps(ROWS),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "array.json.gz": gzip.compress(json.dumps(ROWS).encode()),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "pandas.json": json.dumps({name: {i: row[name] for i, row in enumerate(ROWS)} for name in ROWS[0]}),
    "clean.csv": table(),
    "clean.tsv": table("\t"),
    "tabs.csv": table("\t"),
    "semicolons.csv": table(";"),
    "pipes.txt": table("|"),
    "excel.csv": ("sep=;\n" + table(";")).replace("\n", "\r\n").encode("utf-8-sig"),
    "excel-unicode.txt": table("\t").replace("\n", "\r\n").encode("utf-16"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "title.csv": "Question,\nExported,2024-01-02\n,\n" + table(),
    "header-case.csv": table(header=(" Problem", "Final Answer ")),
    "empty-rows.csv": table().replace("007\n", "007\n\n,\n  \n") + ",\n",
    "joined.csv": table().replace("007\n", "007\n\ufeffquestion,answer\n"),
    "trailing.csv": table().replace("007\n", "007,\n").replace("/2\n", "/2,\n").replace("-3\n", "-3,\n"),
    "formula.csv": table().replace("007", '="007"'),
    "zipped.tsv.gz": gzip.compress(table("\t").encode()),
    "clean.parquet": PARQUET,
    "zipped.parquet.gz": gzip.compress(PARQUET),
    "clean.arrow": arrow_bytes(pyarrow.feather.write_feather, pa.Table.from_pylist(ROWS)),
}


def pairs(tasks):
    return [(task.messages[-1]["content"], task.answer) for task in tasks]


@pytest.mark.parametrize("name", SAME)
def test_every_form_gives_the_same_tasks(data, name):
    tasks = data.tasks(data.write(name, SAME[name]))
    assert pairs(tasks) == PAIRS
    assert [task.id for task in tasks] == [0, 1, 2]


GOOD = '{"question": "a", "answer": "1"}\n'

REFUSED = {
    "latin.csv": (("question,answer\nb,1\nZoë,2\n").encode("cp1252"), "line 3", "dataset.encoding=cp1252"),
    "nul.csv": ("question,answer\nb\0,1\n", "line 2", "NUL"),
    "comma.csv": ("question,answer\na,1\nb,1,000\n", "line 3", "quote cells that contain ','"),
    "comma-into-blank.csv": ("question,answer,note\na,1,\nb, c?,2,\n", "line 3", "has 4 cells"),
    "short.csv": ("question,answer,topic\na,1,sums\nb,sums\n", "line 3", "has 2 cells"),
    "open-quote.csv": ('question,answer\n"a\n",1\n"b,2\nc,3\n', "line 4", "quoted cell"),
    "no-header.csv": ("a,1\nb,2\n", "no header line", "dataset.columns.question"),
    "row-like-header.csv": ("q,a,type\nb,1,text\nc,2,text\n", "no header line", "'q,a,type'"),
    "twin.csv": ("question,answer,answer\na,1,2\n", "line 1", "2 columns are named 'answer'"),
    "twin-case.csv": ("question,answer,Answer\na,1,2\n", "line 2", "differ only in spelling"),
    "blank-answer.csv": ("Title\n\nquestion,answer\na,1\nb,\n", "line 5", "'answer' is empty"),
    "formula-error.csv": ("question,answer\na,#DIV/0!\n", "line 2", "spreadsheet error"),
    "header-only.csv": ("question,answer\n", "no usable rows", ""),
    "empty.jsonl": ("", "no usable rows", ""),
    "cut.jsonl": (GOOD + '\n{"question": "b", "answer"\n' + GOOD, "line 3", "not valid JSON"),
    "cut-at-end.jsonl": (GOOD + '{"question": "b', "line 2", "Unterminated string"),
    "cut.json": (f"[{GOOD},{GOOD}", "after row 2", "no closing bracket"),
    "title.jsonl": ("My questions\n" + GOOD, "line 1", "expected a JSON object"),
    "lists.json": ('[["a", 1]]', "row 1", "expected a JSON object"),
    "twin.jsonl": ('{"question": "a", "answer": 1, "answer": 2}', "line 1", "'answer' appears twice"),
    "deep.jsonl": (GOOD + '{"question": "a", "x": ' + "[" * 65 + "]" * 65 + "}", "line 2", "64 levels"),
    "deeper.jsonl": ('{"x": ' + "[" * 200_000, "line 1", "64 levels"),
    "half-emoji.jsonl": ('{"question": "a \\ud83d", "answer": 1}', "line 1", "half of a character"),
    "cut.jsonl.gz": (gzip.compress(GOOD.encode() * 9)[:-9], "damaged or incomplete gzip", ""),
    "cut.parquet": (PARQUET[:-20], "damaged or incomplete", ""),
    "sheet.xlsx": (b"PK\x03\x04rest", "workbook", ""),
    "pointer.parquet": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull", ""),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_file_the_row_and_the_cause(data, name):
    content, place, cause = REFUSED[name]
    message = data.refusal(data.write(name, content))
    assert name in message and place in message and cause in message


def test_settings_read_what_is_not_guessed(data):
    legacy = data.write("a.csv", "question:answer\nИмя?:1\n".encode("cp1251"))
    assert pairs(data.tasks(legacy, encoding="cp1251", delimiter=":")) == [("Имя?", "1")]
    raw = data.write("b.tsv", 'question\tanswer\n"Up" has how many letters?\t2\n')
    assert "dataset.quoting=false" in data.refusal(raw)
    assert pairs(data.tasks(raw, quoting=False)) == [('"Up" has how many letters?', "2")]


def test_json_numbers_stay_as_typed(data):
    typed = ["1.50", "1e3", "0", "2.0", "0.00000001", "123456789012345678901234567890", "false"]
    path = data.write("a.jsonl", "".join(f'{{"question": "a", "answer": {text}}}\n' for text in typed))
    assert [task.answer for task in data.tasks(path)] == typed


def test_parquet_values_become_plain_ones(data):
    columns = {
        "question": [b"a", b"b"],
        "answer": pa.array([0.1, 1e-7], pa.float32()),
        "day": [datetime.date(2024, 1, 2), None],
        "price": [decimal.Decimal("1.50"), None],
        "image": [b"\xff", None],
    }
    tasks = data.tasks(data.write("a.parquet", arrow_bytes(pq.write_table, pa.table(columns))))
    assert pairs(tasks) == [("a", "0.1"), ("b", "0.0000001")]
    assert tasks[0].row == {
        "question": "a",
        "answer": 0.1,
        "day": "2024-01-02",
        "price": "1.50",
        "image": "/w==",
    }


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet"])
def test_a_row_past_the_size_limit_is_refused_until_the_limit_is_raised(data, name):
    rows = [{"question": "a", "answer": "1"}, {"question": "long\n" * 300_000, "answer": "2"}]
    content = {
        "a.jsonl": rows,
        "a.json": json.dumps(rows),
        "a.csv": f'question,answer\na,1\n"{rows[1]["question"]}",2\n',
        "a.parquet": arrow_bytes(pq.write_table, pa.Table.from_pylist(rows)),
    }
    path = data.write(name, content[name])
    message = data.refusal(path, max_row_mb=1)
    assert "limit of 1 MB" in message and "dataset.max_row_mb" in message
    assert data.tasks(path, max_row_mb=2)[1].row == rows[1]


def test_an_oversized_row_is_refused_before_its_end_is_read(data):
    # Reading to the end would meet the cut in the gzip stream and report that.
    path = data.write("a.jsonl.gz", gzip.compress(b'{"question": "' + b"a" * 8_000_000)[:-20])
    assert "limit of 1 MB" in data.refusal(path, max_row_mb=1)


def test_json_lines_come_with_their_line_numbers(data):
    path = data.write("a.jsonl", '\r\n{"id": 0}\r\n\r\n{"id": "a\u2028b"}\r\n{}'.encode("utf-16"))
    assert list(read_json_lines(path)) == [(2, {"id": 0}), (4, {"id": "a\u2028b"}), (5, {})]
    with pytest.raises(RlxError, match=r"Cannot read .*absent.jsonl: No such file"):
        list(read_json_lines(data.folder / "absent.jsonl"))


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(st.lists(st.dictionaries(st.text(), VALUES, max_size=3), max_size=4), st.integers(1, 9), st.booleans())
def test_streaming_equals_json_loads_wherever_the_reads_end(data, monkeypatch, rows, chunk, ascii_only):
    monkeypatch.setattr(records, "_CHUNK", chunk)
    path = data.write("a.json", json.dumps(rows, ensure_ascii=ascii_only, indent=1))
    assert [row for _, row in read_json_lines(path)] == rows


def test_a_local_text_file_imports_no_heavy_library(data):
    program = (
        "import sys; from rlx.data.config import DatasetConfig; from rlx.data.loading import all_tasks;"
        "print(len(list(all_tasks(DatasetConfig(path=sys.argv[1])))),"
        "{'pyarrow', 'datasets', 'pandas', 'huggingface_hub', 'torch'} & sys.modules.keys())"
    )
    command = [sys.executable, "-c", program, data.write("a.jsonl", LINES)]
    assert subprocess.check_output(command, text=True) == "3 set()\n"
