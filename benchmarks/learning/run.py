"""Launches a study's runs, tabulates their first and last scores, and draws their curves.

    python benchmarks/learning/run.py benchmarks/learning/diffusion.yaml

A study is a YAML file with the fields of `Study`. Every arm runs once for each seed, through launch.py, from
the top of the checkout. A finished run is not repeated, so a study can be run in pieces. The command fails
unless the first metric rises in every run but the controls.
"""

import argparse
import math
import resource
import statistics
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import yaml
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rlx.runs.directory import Run
from rlx.runs.launch import Launch
from rlx.runs.metrics import reports
from rlx.seeds import derive_seed

ROOT = Path(__file__).resolve().parents[2]
# One run's values, by metric and epoch.
Curves = dict[str, dict[int, float]]


@dataclass(frozen=True, kw_only=True)
class Study:
    seeds: list[int]
    # Of every run.
    overrides: list[str]
    # Each arm's own overrides, by its title. They come later, so they win.
    arms: dict[str, list[str]]
    # The keys of metrics between 0 and 1, by their label. They are shown as percentages.
    metrics: dict[str, str]
    # The titles of arms that are not expected to rise.
    controls: list[str] = field(default_factory=list)


def launch(overrides: list[str], runs_dir: Path) -> Curves:
    name = f"{derive_seed(*overrides):016x}"
    if not Run(runs_dir / name).final.exists():
        command = [sys.executable, "launch.py", *overrides, f"runs_dir='{runs_dir}'", f"name='{name}'"]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(f"{' '.join(overrides)} failed:\n{done.stderr}")
    run = Run.open(runs_dir / name)
    curves: Curves = defaultdict(dict)
    for report in reports(run, Launch.all(run)[-1].graph):
        for key, value in report.values.items():
            curves[key][report.stage.epoch] = value
    return dict(curves)


def ends(curve: dict[int, float]) -> tuple[float, float]:
    return 100 * curve[min(curve)], 100 * curve[max(curve)]


def print_table(study: Study, results: dict[str, list[Curves]], seeds: list[int]) -> None:
    print("| Arm | Metric, % |", *(f"Seed {seed} |" for seed in seeds), "Mean |")
    print("|---|---|" + "--:|" * (len(seeds) + 1))
    for arm, runs in results.items():
        for label, key in study.metrics.items():
            if key in runs[0]:
                pairs = [ends(run[key]) for run in runs]
                means = [statistics.fmean(column) for column in zip(*pairs, strict=True)]
                print(f"| {arm} | {label} |", *(f"{a:.1f} → {b:.1f} |" for a, b in [*pairs, means]))


def draw(study: Study, results: dict[str, list[Curves]], file: Path, *, zoom: bool = False) -> None:
    """A panel for each arm, with a thin line for each seed and a thick one for their mean."""
    columns = 2 if len(results) == 4 else min(3, len(results))
    rows = math.ceil(len(results) / columns)
    figure = Figure(figsize=(3.3 * columns, 2.6 * rows + 0.4), layout="constrained")
    panels = figure.subplots(rows, columns, sharey=True, squeeze=False).ravel()
    legend = {}
    for panel, (arm, runs) in zip(panels, results.items(), strict=False):
        for number, (label, key) in enumerate(study.metrics.items()):
            if key in runs[0]:
                epochs = sorted(runs[0][key])
                values = [[100 * run[key][epoch] for run in runs] for epoch in epochs]
                panel.plot(epochs, values, color=f"C{number}", linewidth=0.8, alpha=0.5)
                means = list(map(statistics.fmean, values))
                (legend[label],) = panel.plot(epochs, means, color=f"C{number}", linewidth=2.2)
        panel.set(title=arm, xlabel="Epoch")
        if not zoom:
            panel.set_ylim(0, 102)
        panel.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
    for panel in panels[::columns]:
        panel.set_ylabel("%")
    for panel in panels[len(results) :]:
        panel.remove()
    figure.legend(
        legend.values(), legend.keys(), loc="outside upper center", ncols=len(legend), frameon=False
    )
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study", type=Path)
    parser.add_argument("overrides", nargs="*", help="further settings of every run")
    parser.add_argument("--arms", nargs="+", help="only these titles")
    parser.add_argument("--seeds", nargs="+", type=int, help="in place of the study's")
    parser.add_argument("--runs-dir", type=Path, default=ROOT / "runs/learning")
    parser.add_argument("--picture", type=Path, help="where to draw the curves")
    options = parser.parse_args()
    study = Study(**yaml.safe_load(options.study.read_text()))
    if unknown := set(options.arms or []) - study.arms.keys():
        parser.error(f"there is no arm {unknown.pop()!r}: choose among {list(study.arms)}")
    seeds, results = options.seeds or study.seeds, defaultdict(list)
    first = next(iter(study.metrics.values()))
    for arm in options.arms or study.arms:
        for seed in seeds:
            overrides = [*study.overrides, *study.arms[arm], *options.overrides, f"seed={seed}"]
            curves = launch(overrides, options.runs_dir.resolve())
            if first not in curves:
                sys.exit(f"{arm} has no metric {first}. It has {', '.join(sorted(curves))}.")
            results[arm].append(curves)
            print(
                f"{arm}, seed {seed}:", *(f"{each:.3f}" for each in curves[first].values()), file=sys.stderr
            )
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"New runs took {usage.ru_utime + usage.ru_stime:.0f} CPU seconds.", file=sys.stderr)
    print_table(study, results, seeds)
    if options.picture:
        draw(study, results, options.picture)
    gains = {arm: [ends(run[first]) for run in runs] for arm, runs in results.items()}
    gains = {arm: pairs for arm, pairs in gains.items() if arm not in study.controls}
    if flat := [arm for arm, pairs in gains.items() if any(last <= start for start, last in pairs)]:
        sys.exit(f"{first} did not rise in every run of: {', '.join(flat)}.")


if __name__ == "__main__":
    main()
