"""All that needs a GPU, in under ten minutes on one: python -m benchmarks.gpu_check [PART ...]

Two ranks share the GPU, so that DeepSpeed and NCCL are used. Without a GPU the same parts run on the CPU,
which shows only that this script works.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
HAS_GPU = bool(shutil.which("nvidia-smi"))
TESTS = ["tests/models/test_kernels.py", "tests/models/test_fused.py"]
SPEED_ROWS = ["kernels-sampling", "kernels-training", "tracerl-steps"]
# NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
AS_TWO_HOSTS = '#!/bin/sh\nNCCL_HOSTID=rank$RANK NCCL_SOCKET_IFNAME=lo exec "$@"\n'
VARIABLES = ["COMPILE=1", "RECOMPUTE=as_needed", "OFFLOAD_SAMPLER=as_needed", "OVERLAP=1", "SHARE_PROMPTS=1"]
OPTIONS = [f"+launcher.env.RLX_{variable}" for variable in VARIABLES]
PATIENCE_S = 400


class Failed(Exception):
    """With what was printed."""


def python(*arguments: str) -> str:
    try:
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=PATIENCE_S,
        )
    except subprocess.TimeoutExpired as error:
        raise Failed(f"{(error.output or b'').decode()}\nNo end in {PATIENCE_S} s.") from error
    if done.returncode:
        raise Failed(done.stdout.decode())
    return done.stdout.decode()


def settings(folder: Path, *overrides: str) -> list[str]:
    """A smoke run on two ranks, unless the overrides say otherwise."""
    (container := folder / "host").write_text(AS_TWO_HOSTS)
    container.chmod(0o755)
    return [
        *(
            "experiment=smoke",
            "dataset=toy",
            "launcher=local",
            f"runs_dir={folder}",
            "launcher.tasks_per_node=2",
        ),
        *(f"launcher.gpus_per_node={int(HAS_GPU)}", f"launcher.container=[{container}]", *overrides),
    ]


def tests(folder: Path) -> str:
    return python("-m", "pytest", "-q", "--tb=short", "--show-capture=no", "--numprocesses=3", *TESTS)


def rehearsal(folder: Path) -> str:
    return python("-c", "from rlx.cli.main import main; main()", "doctor", "--rehearse", *settings(folder))


def launch(*overrides: str, folder: Path) -> str:
    return python("launch.py", *settings(folder, *overrides))


def kill_and_resume(folder: Path) -> str:
    command = ["launch.py", *settings(folder, "model=sdar", "epochs=3", "checkpoint.every=1")]
    with ThreadPoolExecutor() as beside:
        whole = beside.submit(python, *command, "name=whole")
        with subprocess.Popen([sys.executable, *command, "name=killed"], cwd=ROOT) as first:
            while first.poll() is None and not (folder / "killed/epochs/0002/sample").exists():
                time.sleep(0.02)
            first.kill()
        if (folder / "killed/final").exists() or first.returncode >= 0:
            raise Failed(f"The run ended with status {first.returncode} before it could be killed.")
        printed = python(*command, "name=killed")
        whole.result()
    expected, found = (
        (folder / name / "final/model.safetensors").read_bytes() for name in ("whole", "killed")
    )
    if found != expected:
        raise Failed(f"{printed}\nThe weights differ from those of a run that was not killed.")
    return f"{printed}\nKilled in epoch 2 and resumed, it ends with the weights of a run that was not killed."


def speed(folder: Path) -> str:
    return python(
        "-m", "benchmarks.speed", *SPEED_ROWS, "--rounds=2", f"--size={'gpu' if HAS_GPU else 'tiny'}"
    )


PARTS: dict[str, Callable[..., str]] = {
    "tests": tests,
    "rehearsal": rehearsal,
    "kill-and-resume": kill_and_resume,
    "zero-3": partial(launch, "model=llada", "trainer.memory.zero_stage=3"),
    "lora": partial(launch, "model=qwen", "trainer.lora.rank=4", "trainer.memory.zero_stage=3"),
    "value-and-offload": partial(
        launch, "model=sdar", "trainer=tracerl_value", "trainer.memory.offload=true"
    ),
    "one-rank": partial(launch, "model=sdar", "launcher.tasks_per_node=1"),
    "options": partial(launch, "model=sdar", "checkpoint.background=true", *OPTIONS),
    "speed": speed,
}


def attempt(name: str) -> tuple[bool, str]:
    """Whether the part passed, and its section of the report."""
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        try:
            passed, printed = True, PARTS[name](folder=Path(folder))
        except Failed as failure:
            logs = sorted(Path(folder).rglob("*.log"))
            passed, printed = False, "\n".join([str(failure), *(log.read_text()[-4000:] for log in logs)])
    heading = f"{name}: {'passed' if passed else 'FAILED'} in {time.monotonic() - start:.0f} s"
    print(heading, flush=True)
    return passed, f"== {heading}\n{printed.strip()}\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of: {', '.join(PARTS)}")
    parser.add_argument("--report", type=Path, default=Path("gpu-check.txt"))
    args = parser.parse_args()
    if unknown := [name for name in args.parts if name not in PARTS]:
        parser.error(f"There is no part {unknown[0]}. Choose among: {', '.join(PARTS)}.")
    names, start = args.parts or list(PARTS), time.monotonic()
    with ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) // 2)) as pool:
        results = list(pool.map(attempt, [name for name in names if name != "speed"]))
    # Alone, since it is timed.
    results += [attempt("speed")] if "speed" in names else []
    gpus = (
        subprocess.getoutput("nvidia-smi --list-gpus") if HAS_GPU else "There is no GPU: all ran on the CPU."
    )
    summary = (
        f"{sum(ok for ok, _ in results)} of {len(results)} parts passed in {time.monotonic() - start:.0f} s."
    )
    args.report.write_text("\n".join([gpus, summary, "", *(section for _, section in results)]))
    print(f"{summary} The report is {args.report}.")
    return int(not all(ok for ok, _ in results))


if __name__ == "__main__":
    sys.exit(main())
