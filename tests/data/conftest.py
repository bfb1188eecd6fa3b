import json
from dataclasses import dataclass

import pytest
from needs import ROOT
from omegaconf import OmegaConf

from rlx.data.config import DatasetConfig
from rlx.data.loading import all_tasks
from rlx.data.table import DataSummary, TaskTable, export_tasks
from rlx.data.task import Task
from rlx.errors import RlxError


@dataclass
class Export:
    summary: DataSummary
    train: list[Task]
    eval: list[Task]

    @property
    def notes(self):
        return "\n".join(self.summary.notes)


class Data:
    """Writes files in a test's own folder, and reads them as a launch would."""

    def __init__(self, folder):
        self.folder = folder

    def config(self, path=None, name="custom", **settings):
        if path is not None:
            settings["path"] = str(path)
        named = OmegaConf.load(ROOT / "conf" / "dataset" / f"{name}.yaml")
        return OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(DatasetConfig), named, settings))

    def write(self, name, content):
        """`content` is bytes, text, or rows to write as JSON lines."""
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def sums(self, count, start=0, **columns):
        return [{"question": f"{n}+1?", "answer": str(n + 1), **columns} for n in range(start, start + count)]

    def tasks(self, path, name="custom", **settings):
        return list(all_tasks(self.config(path, name, **settings)))

    def task(self, row, name="custom", **settings):
        [task] = self.tasks(self.write("row.jsonl", [row]), name, **settings)
        return task

    def refusal(self, path, name="custom", **settings):
        with pytest.raises(RlxError) as refused:
            self.export(path, name, **settings)
        return str(refused.value)

    def export(self, path=None, name="custom", evaluate_on=None, trains=True, **settings):
        out = self.folder / ".tables"
        summary = export_tasks(self.config(path, name, **settings), evaluate_on, out, trains=trains)
        return Export(summary, list(TaskTable(out / "train.parquet")), list(TaskTable(out / "eval.parquet")))


@pytest.fixture
def data(tmp_path):
    return Data(tmp_path)
