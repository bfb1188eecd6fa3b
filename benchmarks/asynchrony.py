"""Wall time and idle share of resident runs on the same two ranks: taking turns, against two lanes.

    python benchmarks/asynchrony.py [--rounds 2] [KEY=VALUE ...]

Both sides are real launches of a 34M-parameter model with random weights. Any of a few tokens ends a
response, so lengths are geometric: most are short, and a few reach the limit. Start-up and the first epochs,
in which the pipeline fills, are left out. A rank is idle whenever it uses no CPU.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from rlx.runs.directory import Run
from rlx.runs.launch import Launch
from rlx.runs.metrics import reports
from rlx.runs.timing import spans

ROOT = Path(__file__).resolve().parents[1]
RANKS, FIRST, LAST = 2, 2, 8
SETTINGS = [
    *("experiment=smoke", "model=smollm", "dataset=toy", "dataset.toy.train_tasks=256", "eval.tasks=0"),
    "model.tiny={hidden_size:512,layers:8,mlp_size:2048,heads:8,kv_heads:8}",
    *("model.prompt.format=raw", "decoding.max_new_tokens=256", "decoding.stop_ids=[65,66,67,68,69]"),
    *("rollout.tasks=4", "rollout.group_size=4", "rollout.shards=1", "trainer.steps_per_epoch=1"),
    # Two epochs more, so that the sampler is still at work in the last that is timed.
    *(f"epochs={LAST + 2}", "checkpoint.every=1000", "trainer.lr=1e-6"),
    *("launcher=local", f"launcher.tasks_per_node={RANKS}", "name=run"),
]


def ranks_cpu_seconds(launcher: psutil.Process) -> float:
    ranks = [child for child in launcher.children() if "rlx.stages.worker" in child.cmdline()]
    return sum(sum(rank.cpu_times()[:2]) for rank in ranks)


def measure(overrides: list[str]) -> dict[str, float]:
    """Means over the epochs after FIRST, up to LAST."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, ROOT / "launch.py", *SETTINGS, *overrides, f"runs_dir={folder}"]
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)
        run, marks = Run(Path(folder) / "run"), []
        for epoch in (FIRST, LAST):
            while process.poll() is None and not (run.epoch(epoch) / "train").exists():
                time.sleep(0.02)
            marks.append((time.monotonic(), ranks_cpu_seconds(process) if process.poll() is None else 0))
        if process.wait():
            log.seek(0)
            sys.exit(log.read())
        graph = Launch.all(run)[-1].graph
        timed = [stage for stage in graph.stages if FIRST < stage.epoch <= LAST]
        wall, cpu = (end - start for start, end in zip(*marks, strict=True))
        found = {"epoch_s": wall / (LAST - FIRST), "idle": 1 - cpu / (RANKS * wall)}
        for name in ("sample", "train"):
            own = [span for stage in timed if stage.name == name for span in spans(run, stage)]
            found[f"{name}_s"] = statistics.fmean(span.ended - span.started for span in own)
        lengths = [each.values["train/length"] for each in reports(run, graph) if each.stage in timed]
        return found | {"length": statistics.fmean(lengths)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    print("| Round | Staleness | Epoch, s | Idle | Sample, s | Train, s | Mean length |\n" + "|--:" * 7 + "|")
    ratios: list[float] = []
    overheads: list[float] = []
    for number in range(1, options.rounds + 1):
        sides = [measure([*options.overrides, f"rollout.staleness={staleness}"]) for staleness in (0, 1)]
        for staleness, side in enumerate(sides):
            row = "{epoch_s:.2f} | {idle:.0%} | {sample_s:.2f} | {train_s:.2f} | {length:.0f}".format(**side)
            print(f"| {number} | {staleness} | {row} |", flush=True)
        ratios.append(sides[0]["epoch_s"] / sides[1]["epoch_s"])
        overheads.append(sides[1]["epoch_s"] / max(sides[0]["sample_s"], sides[0]["train_s"]))
    print()
    for name, found in (("Speed-up", ratios), ("Epoch over the synchronous run's slower stage", overheads)):
        print(f"{name}: {statistics.median(found):.2f}x ({min(found):.2f} to {max(found):.2f})")


if __name__ == "__main__":
    main()
