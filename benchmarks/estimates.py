"""The launch's estimates beside the measured peaks of real runs: python -m benchmarks.estimates [RUN ...]

Memory is the sum of the proportional set sizes of a run's processes, which is what a job's limit counts.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from rlx.estimates.sizes import model_sizes
from rlx.launchers.capacity import estimate
from rlx.reporting.text import size
from rlx.runs.directory import Run
from rlx.runs.launch import Launch

ROOT = Path(__file__).resolve().parents[1]
COMMON = ["experiment=smoke", "dataset=toy", "launcher=local", "rollout.tasks=2", "eval.tasks=2", "name=run"]
# 61 million parameters, so that the model outweighs the libraries.
LARGER = [f"model.tiny.{each}" for each in ("hidden_size=1024", "mlp_size=4096", "layers=4", "heads=8")]
RUNS = {
    "smoke": ["model=sdar"],
    "whole": ["model=sdar", *LARGER],
    "lora": ["model=qwen", *LARGER, "trainer.lora.rank=8"],
    "zero-3": ["model=sdar", *LARGER, "launcher.tasks_per_node=2", "trainer.memory.zero_stage=3"],
}


def peaks(overrides: list[str], folder: Path) -> tuple[int, int, int]:
    """Of memory, disk and inodes."""
    command = [sys.executable, str(ROOT / "launch.py"), *COMMON, *overrides, f"runs_dir={folder}"]
    process, memory, disk, inodes = psutil.Popen(command, stdout=subprocess.DEVNULL), 0, 0, 0
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess, FileNotFoundError):
            family = [process, *process.children(recursive=True)]
            memory = max(memory, sum(each.memory_full_info().pss for each in family))
            files = {each.st_ino: each.st_blocks for each in map(os.lstat, (folder / "run").rglob("*"))}
            disk, inodes = max(disk, 512 * sum(files.values())), max(inodes, len(files))
        time.sleep(0.2)
    if process.returncode:
        sys.exit(f"The run failed: {' '.join(command)}")
    return memory, disk, inodes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", nargs="*", metavar="RUN", help=f"any of: {', '.join(RUNS)}")
    for name in parser.parse_args().runs or RUNS:
        with tempfile.TemporaryDirectory() as folder:
            memory, disk, inodes = peaks(RUNS[name], Path(folder))
            cfg = Launch(Run.open(Path(folder, "run")), 1).cfg
        sizes = model_sizes(cfg, {})
        assert sizes
        needs = estimate(cfg, "local", sizes)
        host, stored = needs.memory["local"].host, needs.disk
        print(
            f"{name:<7} memory {size(memory)} (estimated {size(host.least)} to {size(host.most)}), "
            f"disk {size(disk)} ({size(stored.checkpoints + stored.samples)}), "
            f"inodes {inodes} ({stored.inodes:.0f})",
            flush=True,
        )


if __name__ == "__main__":
    main()
