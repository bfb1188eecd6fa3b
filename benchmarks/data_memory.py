"""Peak memory of reading a dataset, at 100,000 and 1,000,000 rows in each format.

    python benchmarks/data_memory.py [--rows 100000 1000000] [--formats jsonl json csv parquet]

Each measurement is a new process. It exports a file of maths questions with scattered text ids, which takes
in the duplicate-id check, the held-out part and the overlap check, and then reads the training table back.
"""

import argparse
import csv
import json
import random
import resource
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from rlx.data.config import DatasetConfig
from rlx.data.table import TaskTable, export_tasks

FORMATS = ["jsonl", "json", "csv", "parquet"]


def rows(count: int) -> Iterator[dict[str, str]]:
    draw = random.Random(0)
    for _ in range(count):
        terms = [draw.randrange(10**6) for _ in range(12)]
        yield {
            "id": f"{draw.getrandbits(96):024x}",
            "question": f"A shop's monthly sales were {terms}. How much did it sell in the whole year?",
            "answer": str(sum(terms)),
        }


def write(path: Path, count: int) -> None:
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(list(rows(count))), path)
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["id", "question", "answer"])
            writer.writeheader()
            writer.writerows(rows(count))
        elif path.suffix == ".json":
            json.dump(list(rows(count)), file)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows(count))


def measure(path: Path) -> tuple[float, float, float]:
    """Peak MiB, processor seconds to export, and milliseconds to take eight scattered tasks."""
    start = time.process_time()
    summary = export_tasks(DatasetConfig(path=str(path)), None, path.parent)
    export_s = time.process_time() - start
    table = TaskTable(path.parent / "train.parquet")
    assert sum(1 for _ in table) == summary.train
    start = time.process_time()
    table.take(random.Random(0).sample(range(len(table)), 8))
    take_ms = (time.process_time() - start) * 1000
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, export_s, take_ms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    args = parser.parse_args()
    print("| Format | Rows | File (MiB) | Peak memory (MiB) | Export (CPU s) | Take 8 (ms) |")
    print("|---|--:|--:|--:|--:|--:|")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh_process:
        for suffix in args.formats:
            for count in args.rows:
                with tempfile.TemporaryDirectory() as folder:
                    path = Path(folder) / f"rows.{suffix}"
                    fresh_process.submit(write, path, count).result()
                    peak, export_s, take_ms = fresh_process.submit(measure, path).result()
                    size = path.stat().st_size / 2**20
                figures = f"{size:.0f} | {peak:.0f} | {export_s:.0f} | {take_ms:.0f}"
                print(f"| {suffix} | {count:,} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
