"""Times `rlx score`, with isolation on, against the human-eval package's harness on the same cores.

    python benchmarks/grading.py HumanEval.jsonl.gz

Both are timed as whole commands, start-up included, in alternating order. They must agree on every program.
"""

import argparse
import gzip
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HARNESS = """
import sys
from human_eval.evaluation import evaluate_functional_correctness
evaluate_functional_correctness(sys.argv[1], k=[1], n_workers=int(sys.argv[3]), problem_file=sys.argv[2])
"""


def write_samples(problems: Path, samples: Path, per_task: int) -> int:
    """Reference solutions, with every fourth program a wrong one."""
    with (gzip.open if problems.suffix == ".gz" else open)(problems, "rt") as lines:
        rows = [row for row in map(json.loads, lines) for _ in range(per_task)]
    with samples.open("w") as file:
        for number, row in enumerate(rows):
            body = "    return None\n" if number % 4 == 3 else row["canonical_solution"]
            print(json.dumps({"task_id": row["task_id"], "completion": f"{body}# {number}\n"}), file=file)
    return len(rows)


def timed(*command: object) -> tuple[float, str]:
    start = time.perf_counter()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - start, done.stdout


def run_rlx(problems: Path, samples: Path, workers: int) -> tuple[float, list[bool]]:
    overrides = ["dataset=humaneval", f"dataset.path='{problems}'", f"reward.workers={workers}"]
    seconds, output = timed(Path(sys.executable).with_name("rlx"), "score", samples, *overrides)
    return seconds, [json.loads(line)["correct"] for line in output.splitlines()]


def run_harness(problems: Path, samples: Path, workers: int) -> tuple[float, list[bool]]:
    seconds, _ = timed(sys.executable, "-c", HARNESS, samples, problems, workers)
    results = Path(f"{samples}_results.jsonl").read_text()
    return seconds, [json.loads(line)["passed"] for line in results.splitlines()]


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("problems", type=Path, help="HumanEval as JSON lines, gzipped or not")
    parser.add_argument("--samples", type=int, nargs="+", default=[1, 10], help="programs for each task")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    workers = len(os.sched_getaffinity(0))
    print(f"{workers} workers; median (range) of {options.repeats} rounds")
    for per_task in options.samples:
        seconds: dict[object, list[float]] = {run_rlx: [], run_harness: []}
        with tempfile.TemporaryDirectory() as folder:
            samples = Path(folder, "samples.jsonl")
            count = write_samples(options.problems, samples, per_task)
            for repeat in range(options.repeats):
                verdicts = []
                for run in (run_rlx, run_harness) if repeat % 2 else (run_harness, run_rlx):
                    elapsed, passed = run(options.problems.absolute(), samples, workers)
                    seconds[run].append(elapsed)
                    verdicts.append(passed)
                if verdicts[0] != verdicts[1] or len(verdicts[0]) != count:
                    sys.exit("The two graders disagree.")
        ratios = [theirs / ours for ours, theirs in zip(seconds[run_rlx], seconds[run_harness], strict=True)]
        print(
            f"{count} programs, {sum(passed)} pass: rlx {spread(seconds[run_rlx])} s, "
            f"human-eval {spread(seconds[run_harness])} s, ratio {spread(ratios)}"
        )


if __name__ == "__main__":
    main()
