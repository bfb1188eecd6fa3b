"""rlx's speed beside plain baselines. docs/performance.md describes each row.

python -m benchmarks.speed [ROW ...] [--size cpu|gpu|tiny] [--rounds 3]
"""

import argparse
import gc
import platform
import sys
import tempfile
import traceback
from pathlib import Path

import torch
import transformers

from . import episodes, growth, grpo, kernels, runs, samples, sampling, update
from .measure import Bench
from .workloads import SIZES

ROWS = {
    "one-at-a-time": sampling.one_at_a_time,
    "padded-blocks": sampling.padded_blocks,
    "canvases": sampling.canvases,
    "shared-prompts": kernels.shared_prompts,
    "tracerl": update.tracerl,
    "tracerl-steps": update.steps,
    "samples-memory": samples.memory,
    "autoregressive": sampling.autoregressive,
    "grpo": grpo.grpo,
    "episodes": episodes.against_trl,
    "resident": runs.resident,
    "resident-shards": runs.shards,
    "growth-length": growth.length,
    "growth-cache": growth.cache,
    "growth-stages": growth.stages,
    "growth-turns": episodes.turns,
    "kernels-sampling": kernels.sampling,
    "kernels-training": kernels.training,
}
_EPISODES = ("episodes", "growth-turns")
# What a size leaves out unless it is asked for.
LEFT_OUT = {
    "cpu": ("kernels", *_EPISODES),
    "gpu": ("growth-stages", "samples-memory", *_EPISODES),
    "tiny": ("grpo", "samples-memory", *_EPISODES),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of: {', '.join(ROWS)}")
    parser.add_argument("--size", choices=SIZES, default="gpu" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--grpo",
        nargs="+",
        default=[],
        metavar="OVERRIDE",
        help="for the grpo row, such as dataset.path=FILE",
    )
    args = parser.parse_args()
    if unknown := [row for row in args.rows if row not in ROWS]:
        parser.error(f"There is no row {unknown[0]}. Choose among: {', '.join(ROWS)}.")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1.")
    if args.size == "gpu" and not torch.cuda.is_available():
        parser.error("--size gpu needs a GPU that torch can use.")
    torch.set_num_threads(1)
    # It plans anew for every shape, which would slow the baselines at every step.
    torch.backends.cuda.enable_cudnn_sdp(False)
    transformers.logging.disable_progress_bar()
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"one {platform.machine()} thread"
    print(f"{device}, torch {torch.__version__}, transformers {transformers.__version__}, size {args.size}")
    print(f"Ratios are the median of {args.rounds} rounds, with the least and the greatest.", flush=True)
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(SIZES[args.size], args.rounds, Path(folder), args.grpo)
        for name in args.rows or [row for row in ROWS if not row.startswith(LEFT_OUT[args.size])]:
            try:
                for line in ROWS[name](bench):
                    print(f"{name:<17} {line}", flush=True)
            except Exception:
                traceback.print_exc()
                print(f"{name:<17} FAILED", flush=True)
                failed = True
            gc.collect()
            torch.cuda.empty_cache()
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
