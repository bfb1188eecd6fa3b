"""CPU time of a smoke run as Slurm jobs, beside that of an earlier commit.

    python benchmarks/jobs.py [--against 088134a] [--rounds 1] [KEY=VALUE ...]

Each side runs on a Slurm cluster of its own, on this machine, with the same interpreter and libraries. Every
process counts, from the launch command to the last job, and so do Slurm's daemons. The sides run at the same
time, since a shared machine's speed changes from minute to minute.
"""

import argparse
import compileall
import ctypes
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CLUSTER = ROOT / ".ci/slurm-cluster"
SETTINGS = ["experiment=smoke", "model=sdar", "launcher=slurm", "name=run"]
# As many tasks as MBPP has, which would need a download.
SETTINGS += ["dataset=toy", "dataset.toy.train_tasks=374", "dataset.toy.eval_tasks=500"]
PARTS = ["launch.py", "conf", "src"]
FIRST_PORT, PORTS = 16900, 10
PR_SET_CHILD_SUBREAPER = 36


def check_out(commit: str | None, folder: Path) -> Path:
    """None is the working tree. Both are compiled, as an installed package is."""
    folder.mkdir()
    if commit:
        archive = subprocess.check_output(["git", "archive", commit, *PARTS], cwd=ROOT)
        subprocess.run(["tar", "--extract"], input=archive, cwd=folder, check=True)
    else:
        for part in PARTS:
            (shutil.copytree if (ROOT / part).is_dir() else shutil.copy)(ROOT / part, folder / part)
    compileall.compile_dir(folder / "src", quiet=1)
    return folder


def cpu_seconds(checkout: Path, port: int, overrides: list[str]) -> float:
    """Of one run. Call it in a new process, which adopts the daemons and so is charged for every job."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    # Short, because it holds Unix sockets.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        ignored = ("PYTHONDONTWRITEBYTECODE", "MLFLOW_TRACKING_URI")
        env = {name: value for name, value in os.environ.items() if name not in ignored} | {
            "PYTHONPATH": str(checkout / "src"),
            "SLURM_CONF": f"{folder}/slurm.conf",
            "CLUSTER_PORT": str(port),
            "RLX_SITE": os.devnull,
        }

        def call(*command: str | Path) -> str:
            return subprocess.check_output(command, env=env, cwd=folder, text=True)

        call(CLUSTER, "start", folder, "1")
        try:
            call(sys.executable, checkout / "launch.py", *SETTINGS, *overrides, f"runs_dir={folder}/runs")
            while call("squeue", "--noheader"):
                time.sleep(5)
        finally:
            call(CLUSTER, "stop", folder)
        with suppress(ChildProcessError):
            while True:
                os.wait()
        run = Path(folder, "runs/run")
        outcome = json.loads((run / "launches/0001/outcome/outcome.json").read_text())
        if problem := outcome["cause"] or json.loads((run / "tracking.json").read_text())["problem"]:
            raise RuntimeError(f"The run of {checkout.name} went wrong: {problem}")
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--against", default="088134a", metavar="COMMIT")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        sides = check_out(None, Path(folder, "now")), check_out(options.against, Path(folder, "before"))
        for _ in range(options.rounds):
            with ProcessPoolExecutor(len(sides), max_tasks_per_child=1) as pool:
                ports = FIRST_PORT, FIRST_PORT + PORTS
                now, before = pool.map(cpu_seconds, sides, ports, [options.overrides] * len(sides))
            print(f"{now:.0f} s of CPU time, against {before:.0f} s at {options.against}", flush=True)
            ratios.append(now / before)
    print(f"Ratio: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
