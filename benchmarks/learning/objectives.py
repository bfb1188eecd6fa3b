"""Tunes each objective's rate on one seed, runs it on fresh seeds, and tabulates its scores and costs.

    python benchmarks/learning/objectives.py

objectives.yaml has the settings. All runs are in this process, and start from the same supervised warm
start. A finished run is not repeated. The command fails unless every run rises.
"""

import argparse
import gc
import json
import logging
import shutil
import sys
import time
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import torch
import yaml
from run import ROOT, Study, draw, ends

from rlx.config.compose import compose
from rlx.launchers.preflight import Preflight, check_settings
from rlx.launchers.start import begin, create_runs
from rlx.plan import Stage
from rlx.runs.final import publish_final
from rlx.runs.metrics import scores
from rlx.seeds import derive_seed
from rlx.stages.runner import StageRunner
from rlx.stages.walk import walk
from rlx.training.examples import Example
from rlx.training.scorer import Scorer

STUDY = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text())


def run(overrides: list[str], runs_dir: Path) -> dict[str, Any]:
    """Its final model, its accuracy by epoch, and what its updates cost."""
    folder = runs_dir / f"{derive_seed(*overrides):016x}"
    record = folder / "result.json"
    if not record.exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        # One store for all, since making one takes as long as a run.
        places = [f"runs_dir='{folder}'", f"tracking.uri='sqlite:///{runs_dir}/mlflow.db'"]
        record.write_text(json.dumps(_measure([*overrides, *places], folder)))
    found = json.loads(record.read_text())
    return found | {"accuracy": {int(epoch): value for epoch, value in found["accuracy"].items()}}


def _measure(overrides: list[str], folder: Path) -> dict[str, Any]:
    cfg = compose(overrides)
    check_settings(cfg)
    request = Preflight(folder / ".scratch").request(cfg)
    create_runs([request], "objectives")
    # No other process will import the launch's copy of the code.
    with patch("rlx.runs.launch.copy_code"):
        launch, forward = begin(request), Scorer._run
    views: Counter[bool] = Counter()
    starts: list[tuple[Stage, float]] = []

    def counted(self: Scorer, batch: Sequence[Example], *rest: Any) -> torch.Tensor:
        views[torch.is_grad_enabled()] += sum(len(example.views) for example in batch)
        return forward(self, batch, *rest)

    runner = StageRunner(launch.run, cfg, launch.graph, state_every=cfg.checkpoint.every, cpus=1)
    with runner, patch.object(Scorer, "_run", counted):
        walk(runner, announce=lambda stage: starts.append((stage, time.process_time())))
    stops = [*(moment for _, moment in starts[1:]), time.process_time()]
    publish_final(launch.run, cfg, launch.graph)
    launch.closed.touch()
    responses = max(1, cfg.epochs * cfg.rollout.tasks * cfg.rollout.group_size)
    return {
        "final": str(launch.run.final),
        "accuracy": scores(launch.run, launch.graph),
        "with_gradient": views[True] / responses,
        "without_gradient": views[False] / responses,
        "seconds": sum(b - a for (stage, a), b in zip(starts, stops, strict=True) if stage.name == "train"),
    }


@cache
def train(arm: str, rate: float, seed: int, runs_dir: Path, more: tuple[str, ...]) -> dict[str, Any]:
    shared = [*STUDY["overrides"], *STUDY["models"].get(arm, [])]
    base = run([*shared, "epochs=0", "eval.tasks=0"], runs_dir)
    own = [*STUDY["arms"][arm], *more, f"model.path='{base['final']}'", "warm_start.steps=0"]
    if "trainer=distill" in own:
        name = STUDY["teacher"]
        teacher = train(name, tune(name, runs_dir, more), STUDY["tuning_seed"], runs_dir, more)
        own.append(f"trainer.teacher.path='{teacher['final']}'")
    found = run([*shared, *own, f"trainer.lr={rate}", f"seed={seed}"], runs_dir)
    curve = " ".join(f"{each:.3f}" for each in found["accuracy"].values())
    print(f"{arm}, rate {rate:g}, seed {seed}: {curve} ({time.process_time():.0f} s)", file=sys.stderr)
    return found


def tune(arm: str, runs_dir: Path, more: tuple[str, ...]) -> float:
    """The rate with the best last score on the tuning seed."""
    runs = {float(rate): train(arm, rate, STUDY["tuning_seed"], runs_dir, more) for rate in STUDY["rates"]}
    return max(runs, key=lambda rate: ends(runs[rate]["accuracy"])[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*", help="further settings of every run but the warm starts")
    parser.add_argument("--rate", type=float, help="in place of tuning")
    parser.add_argument("--seeds", nargs="+", type=int, default=STUDY["seeds"])
    parser.add_argument("--arms", nargs="+", choices=STUDY["arms"], default=STUDY["arms"])
    parser.add_argument("--runs-dir", type=Path, default=ROOT / "runs/objectives")
    parser.add_argument("--picture", type=Path, help="where to draw the curves")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    # Each full collection walks everything that torch and transformers have imported.
    gc.set_threshold(50_000)
    runs_dir, seeds, more, results = options.runs_dir.resolve(), options.seeds, tuple(options.overrides), {}

    print("| Method | Rate |", *(f"Seed {seed} |" for seed in seeds), "Mean | Trained | Scored | Seconds |")
    print("|---|" + "--:|" * (len(seeds) + 5))
    for arm in options.arms:
        rate = options.rate or tune(arm, runs_dir, more)
        results[arm] = runs = [train(arm, rate, seed, runs_dir, more) for seed in seeds]
        pairs = [ends(each["accuracy"]) for each in runs]
        pairs.append((fmean(first for first, _ in pairs), fmean(last for _, last in pairs)))
        costs = (
            fmean(each[key] for each in runs) for key in ("with_gradient", "without_gradient", "seconds")
        )
        cells = [arm, f"{rate:g}", *(f"{a:.1f} → {b:.1f}" for a, b in pairs), *(f"{x:.1f}" for x in costs)]
        print(f"| {' | '.join(cells)} |", flush=True)

    if options.picture:
        study = Study(seeds=seeds, overrides=[], arms={}, metrics={"Held-out accuracy": "accuracy"})
        draw(study, results, options.picture, zoom=True)
    gains = {arm: [ends(each["accuracy"]) for each in runs] for arm, runs in results.items()}
    if flat := [arm for arm, pairs in gains.items() if any(last <= first for first, last in pairs)]:
        sys.exit(f"Accuracy did not rise in every run of: {', '.join(flat)}.")


if __name__ == "__main__":
    main()
