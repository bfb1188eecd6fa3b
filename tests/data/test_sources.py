"""Folders, and the hub as a loopback server plays it."""

import bz2
import hashlib
import json
import lzma
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import datasets
import huggingface_hub.constants
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rlx.data.source import open_source
from rlx.errors import RlxError

COMMIT = "c0ffee" + "0" * 34
CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: main/train-*}
  - {split: test, path: main/test-*}
- config_name: socratic
  data_files:
  - {split: train, path: socratic/train-*}
---
"""


def ids(tasks):
    return [task.id for task in tasks]


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    def look_up(host, *arguments, real=socket.getaddrinfo, **options):
        if host != "127.0.0.1":
            pytest.fail(f"a test asked for {host}")
        return real(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)


@pytest.fixture
def repository(data):
    """Laid out as openai/gsm8k is."""
    folder = data.write("repo/README.md", CARD).parent
    for name, rows in {
        "main/train-00000-of-00002.parquet": data.sums(3, start=10),
        "main/train-00001-of-00002.parquet": data.sums(3, start=20),
        "main/test-00000-of-00001.parquet": data.sums(2),
        "socratic/train-00000-of-00001.parquet": data.sums(10),
    }.items():
        pq.write_table(pa.Table.from_pylist(rows), data.write(f"repo/{name}", b""))
    return folder


def test_a_folder_in_the_hubs_layout(data, repository):
    export = data.export(repository, "gsm8k")
    assert [task.answer for task in export.train] == ["11", "12", "13", "21", "22", "23"]
    assert (ids(export.eval), ids(export.train)) == ([0, 1], [2, 3, 4, 5, 6, 7])
    assert data.tasks(repository, "gsm8k") == export.eval + export.train
    assert "read main/test-00000-of-00001.parquet, main/train-00000" in export.notes
    assert data.export(repository, subset="socratic").summary.train == 9
    assert "dataset.subset" in data.refusal(repository) and "['main', 'socratic']" in data.refusal(repository)
    assert "dataset.eval_split to one of test, train" in data.refusal(repository, "gsm8k", eval_split="tset")


@pytest.mark.parametrize(
    ("names", "card"),
    [
        (["train.jsonl", "my_dev.jsonl", "test-1.jsonl", "test-2.jsonl", "metadata.json"], None),
        (["train/MATH_train.json"], None),
        (["test/AIME2024.json"], "license: mit"),
        (["data/easy-00000-of-00001.jsonl", "data/hard-00000-of-00001.jsonl"], None),
        (["latest.jsonl", "contest.jsonl", ".hidden/train.jsonl"], None),
        (["a.jsonl", "b.jsonl", "x/a.jsonl"], "configs: [{config_name: default, data_files: '*.jsonl'}]"),
        (
            ["x/y/a.jsonl", "b.jsonl"],
            "configs: [{config_name: c, data_files: [{split: test, path: 'x/**'}]}]",
        ),
        (["x/test.jsonl", "train.jsonl"], "configs: [{config_name: c, data_dir: x}]"),
        (["eval/train.jsonl", "eval/test.jsonl"], "configs: [{config_name: c, data_dir: eval}]"),
        (
            ["eval/train-00000-of-00001.jsonl", "eval/test-00000-of-00001.jsonl"],
            "configs: [{config_name: c, data_dir: eval}]",
        ),
        (["train/data-00000-of-00001.jsonl", "test/data-00000-of-00001.jsonl"], None),
        (["train-00000-of-00001.jsonl", "validation-00000-of-00001.jsonl"], None),
    ],
)
def test_files_fall_into_the_splits_that_datasets_finds(data, monkeypatch, names, card):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    folder = data.folder / "set"
    for name in names:
        data.write(f"set/{name}", data.sums(1))
    if card:
        data.write("set/README.md", f"---\n{card}\n---\n")
    builder = datasets.load_dataset_builder(str(folder), cache_dir=str(data.folder / "cache"))
    theirs = {str(split): list(files) for split, files in builder.config.data_files.items()}
    files = open_source(data.config(folder), "dataset").files
    assert {
        split or "train": [str(folder / name) for name in names] for split, names in files.items()
    } == theirs


@pytest.mark.parametrize(
    "names",
    [
        ("data/train-00000-of-00001.jsonl", "data/val-00000-of-00001.jsonl"),
        ("data/train-00000-of-00001.jsonl", "data/eval-00000-of-00001.jsonl"),
        ("train-00000-of-00001.jsonl", "eval-00000-of-00001.jsonl"),
        ("train-00000-of-00001.jsonl", "val-00000-of-00001.jsonl"),
        ("Train.jsonl", "Test.jsonl"),
        ("train_without_test.jsonl", "test.jsonl"),
    ],
)
def test_evaluation_finds_its_split_by_any_usual_name(data, names):
    data.write(f"set [1]/{names[0]}", data.sums(5))
    data.write(f"set [1]/{names[1]}", data.sums(2, start=5))
    summary = data.export(data.folder / "set [1]").summary
    assert (summary.train, summary.eval) == (5, 2)


@pytest.mark.parametrize(
    ("splits", "others"),
    [
        ({"test": ["test.jsonl"], "train": ["train/a.jsonl"]}, ["train/config.json", "__old/test.jsonl"]),
        ({"test": ["Test.jsonl"], "train": ["train.jsonl"]}, ["metadata.json", "._test.jsonl"]),
        ({"validation": ["dev.jsonl"], "train": ["data/train-00000-of-00001.jsonl"]}, []),
        ({"train": ["train-00000-of-00001.jsonl"], "val": ["val-00000-of-00001.jsonl"]}, []),
        ({"train": ["train-00000-of-00001.jsonl"], "hard": ["hard-00000-of-00001.jsonl"]}, []),
        ({name: [f"{name}-00000-of-00001.jsonl"] for name in ("train_gen", "train_sft")}, []),
        ({"test": ["test.jsonl"], "train": ["train.jsonl"]}, ["train.jsonl.zip", "test.jsonl.bz2"]),
    ],
)
def test_folders_have_the_splits_that_name_stored_runs(data, splits, others):
    for name in (*others, *(name for names in splits.values() for name in names)):
        data.write(f"set/{name}", data.sums(1))
    assert open_source(data.config(data.folder / "set"), "dataset").files == splits


def test_files_that_are_no_data_make_no_split(data):
    for name in ("test.py", "notes.txt", "more.txt"):
        data.write(f"set/{name}", "")
    assert len(data.tasks(data.write("set/sums.jsonl", data.sums(3)).parent)) == 3


def test_no_compressed_shard_is_dropped(data):
    data.write("set/train-0.jsonl", data.sums(1))
    data.write("set/train-1.jsonl.bz2", bz2.compress(json.dumps(data.sums(1, 1)).encode()))
    data.write("set/train-2.jsonl.xz", lzma.compress(json.dumps(data.sums(1, 2)).encode()))
    assert [task.answer for task in data.tasks(data.folder / "set")] == ["1", "2", "3"]
    assert "zstd" in data.refusal(data.write("set/train-3.jsonl.zst", b"\x28\xb5\x2f\xfd....").parent)


@pytest.mark.parametrize(
    "card", ["", "---\nconfigs: [{config_name: default, data_files: '*/a.jsonl'}]\n---\n"]
)
def test_a_subset_must_exist_unless_it_is_the_presets_own(data, card):
    folder = data.write("set/README.md", card).parent
    data.write("set/easy/a.jsonl", data.sums(2))
    data.write("set/hard/a.jsonl", data.sums(3, start=2))
    assert "dataset.subset=haard" in data.refusal(folder, subset="haard")
    assert "dataset.subset=mian" in data.refusal(folder, "gsm8k", subset="mian")
    assert (len(data.tasks(folder, subset="hard")), len(data.tasks(folder, "gsm8k"))) == (3, 5)


def test_saved_datasets(data):
    chat = [{"messages": [{"role": "user", "content": f"Q{n}"}], "answer": "007"} for n in range(10)]
    saved = datasets.DatasetDict(
        train=datasets.Dataset.from_list(chat), test=datasets.Dataset.from_list(chat).select([3, 1])
    )
    saved.save_to_disk(data.folder / "both", num_shards={"train": 2, "test": 1})
    # This leaves a cache file among the shards.
    datasets.load_from_disk(data.folder / "both")["train"].map(lambda row: {"answer": "wrong"})
    export = data.export(data.folder / "both")
    assert [task.row for task in export.train] == chat
    assert [task.row for task in export.eval] == [chat[3], chat[1]]
    assert data.export(data.folder / "both" / "train").summary.train == 9


def test_ids_may_restart_in_each_split_except_when_scoring(data):
    for split, start in (("train", 0), ("test", 5)):
        data.write(f"set/{split}.jsonl", [{"id": n, **row} for n, row in enumerate(data.sums(2, start))])
    assert ids(data.export(data.folder / "set").eval) == [0, 1]
    with pytest.raises(RlxError, match=r"train.jsonl, line 1: duplicate id 0, first used at .*test.jsonl"):
        data.tasks(data.folder / "set")


def test_a_split_may_be_a_linked_folder(data):
    data.write("set/train/a.jsonl", data.sums(5))
    (data.folder / "set/test").symlink_to(data.write("elsewhere/a.jsonl", data.sums(2, start=5)).parent)
    summary = data.export(data.folder / "set").summary
    assert (summary.train, summary.eval) == (5, 2)


def test_unclear_folders_are_refused(data):
    assert "holds no JSON" in data.refusal(data.write("empty/notes.md", "").parent)
    data.write("copies/a.jsonl", data.sums(2))
    assert "several formats" in data.refusal(data.write("copies/a.csv", "question\nQ\n").parent)
    data.write("years/2023/train.jsonl", data.sums(2))
    data.write("years/2024/train.jsonl", data.sums(3))
    assert "dataset.subset to one of 2023, 2024" in data.refusal(data.folder / "years")
    assert len(data.tasks(data.folder / "years", subset="2024")) == 3


@pytest.fixture
def hub(data, repository, monkeypatch):
    """Serves `repository` as openai/gsm8k, and lists the paths that were asked for."""
    files = {path.relative_to(repository).as_posix(): path for path in repository.rglob("*.*")}
    info = {"id": "openai/gsm8k", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
    requests = []

    def entry(path):
        name, kind = path.relative_to(repository).as_posix(), "directory" if path.is_dir() else "file"
        return {"type": kind, "path": name, "size": path.stat().st_size, "oid": COMMIT}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            url = urlsplit(self.path)
            repo, _, rest = unquote(url.path).partition("/datasets/openai/gsm8k")
            _, action, revision, name = [*rest.split("/", 3), "", "", ""][:4]
            if repo not in ("", "/api"):
                self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
            elif revision not in ("", "main", "v1", COMMIT):
                self.answer(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
            elif action in ("", "revision"):
                self.answer(200, json.dumps(info).encode(), {})
            elif action == "tree" and (repository / name).is_dir():
                below = (repository / name).glob("**/*" if "recursive=true" in url.query.lower() else "*")
                self.answer(200, json.dumps(list(map(entry, below))).encode(), {})
            elif action == "resolve" and name in files:
                body = files[name].read_bytes()
                self.answer(200, body, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()})
            else:
                self.answer(404, b"{}", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})

        def do_POST(self):
            asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
            found = [entry(path) for name, path in files.items() if f"paths={name}" in asked]
            self.answer(200, json.dumps(found).encode(), {})

        do_HEAD = do_GET

        def answer(self, status, body, headers):
            self.send_response(status)
            for header, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(header, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        def log_message(self, *args):
            """Keep the test's output clean."""

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(data.folder / "cache"),
            "HF_ASSETS_CACHE": str(data.folder / "assets"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        for name, value in {
            "HF_ENDPOINT": url,
            "HUB_DATASETS_URL": url + "/datasets/{repo_id}/resolve/{revision}/{path}",
            "HF_DATASETS_CACHE": data.folder / "converted",
            "DOWNLOADED_DATASETS_PATH": data.folder / "downloads",
            "HF_HUB_OFFLINE": False,
            # These two would ask other hosts.
            "HF_UPDATE_DOWNLOAD_COUNTS": False,
            "USE_PARQUET_EXPORT": False,
        }.items():
            monkeypatch.setattr(datasets.config, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        server.requests = requests
        yield server
        server.shutdown()


def test_a_hub_dataset_is_pinned_and_only_its_subset_is_fetched(data, repository, hub):
    export = data.export(name="gsm8k", revision="v1")
    assert (export.summary.revisions, export.summary.digests) == ({"dataset.path": COMMIT}, {})
    assert export.eval + export.train == data.tasks(repository, "gsm8k")
    assert not any("resolve" in path and "socratic" in path for path in hub.requests)


def test_an_evaluation_set_fetches_no_training_files(data, hub):
    export = data.export(data.write("a.jsonl", data.sums(3)), evaluate_on=data.config(name="gsm8k"))
    assert export.summary.revisions == {"eval.dataset.path": COMMIT}
    assert export.summary.eval == 2
    assert not any("resolve" in path and "train" in path for path in hub.requests)


def test_hub_failures_suggest_a_local_file(data, hub, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    assert "Revision 'v9' doesn't exist" in data.refusal(None, "gsm8k", revision="v9")
    assert "['main', 'socratic']" in data.refusal(None, "gsm8k", subset="mian")
    unknown = data.refusal("openai/gsm9k")
    assert "doesn't exist on the Hub" in unknown and "dataset.path=FILE" in unknown
    hub.shutdown()
    hub.server_close()
    unreachable = data.refusal("openai/other")
    assert "Couldn't reach" in unreachable and "dataset.path=FILE" in unreachable


@pytest.mark.parametrize("warmed_by", ["rlx", "datasets"])
def test_a_warm_cache_serves_offline(data, repository, hub, monkeypatch, warmed_by):
    data.export(name="gsm8k") if warmed_by == "rlx" else datasets.load_dataset("openai/gsm8k", "main")
    for module in (datasets.config, huggingface_hub.constants):
        monkeypatch.setattr(module, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    export = data.export(name="gsm8k")
    assert export.eval + export.train == data.tasks(repository, "gsm8k")
    assert export.summary.revisions == {"dataset.path": COMMIT} and "cached commit" in export.notes
    assert "gsm8k" in data.refusal(None, "gsm8k", revision="v2")
    assert "gsm8k" in data.refusal(None, "gsm8k", subset="socratic")
    assert hub.requests == []


@pytest.mark.parametrize(
    "path", ["mine/a.jsonl", "mine/a.csv.gz", "./a/b", "/a/b", "a/b/c", "a", "repo/a", "data/a"]
)
def test_a_missing_local_path_is_never_sent_to_the_hub(data, hub, monkeypatch, path):
    monkeypatch.chdir(data.folder)
    assert f"dataset.path={path} does not exist" in data.refusal(path)
    assert hub.requests == []
