"""The held-out loss of a model that a run turned into block diffusion, before and after its training.

    python benchmarks/block_conversion.py runs/blocks

All are scored on the same shortest held-out solutions, revealed in the same random order. The first line
reads the untrained weights without the autoregressive shift, as SDAR would.
"""

import argparse
import random
from dataclasses import fields
from pathlib import Path

from rlx import Completion, Decoding
from rlx.algorithms.random_order import fill_last_block, random_steps
from rlx.algorithms.replay import replayed
from rlx.data.table import TaskTable
from rlx.models.checkpoint import Checkpoint
from rlx.models.config import Instructions, PromptConfig
from rlx.models.families.block_diffusion import BlockDiffusion
from rlx.models.prompts import encode_prompt, encode_solution
from rlx.models.tokenizer import load_tokenizer
from rlx.runs.directory import Run
from rlx.training.config import TrainerConfig
from rlx.training.scorer import Scorer
from rlx.world import World

DECODING = Decoding(block_size=4)
PROMPT = PromptConfig(format="chatml", instructions=Instructions(math="{question}"))
SOLUTIONS = 4


class Unshifted(Checkpoint):
    family = BlockDiffusion()


def held_out_loss(weights: Path, tasks: TaskTable, shifted: bool) -> float:
    scorer, tokenizer = Scorer(weights, TrainerConfig(), World(), "auto"), load_tokenizer(weights)
    stop_ids = scorer.checkpoint.own_stop_ids
    if not shifted:
        # No setting offers this.
        scorer.checkpoint = Unshifted(
            **{each.name: getattr(scorer.checkpoint, each.name) for each in fields(Checkpoint)}
        )
    rng, pairs = random.Random(0), []
    for task in sorted(tasks, key=lambda task: len(task.solution or ""))[:SOLUTIONS]:
        prompt = encode_prompt(tokenizer, PROMPT, task)
        solution = encode_solution(tokenizer, task, stop_ids[0])
        tokens = fill_last_block(BlockDiffusion(), prompt, solution, DECODING.block_size)
        steps = random_steps(BlockDiffusion(), len(tokens), DECODING.block_size, rng)
        pairs.append((prompt, Completion(tokens=tokens, step_map=steps)))
    found = scorer.score(replayed(scorer, pairs, DECODING), DECODING).values()
    return -sum(float(part.sum()) for part in found) / sum(map(len, found))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    run = Run.open(parser.parse_args().run)
    (start,) = (run.path / "prepare" / "models").iterdir()
    for label, weights, shifted in (
        ("untrained, unshifted", start, False),
        ("untrained", start, True),
        ("trained", run.final, True),
    ):
        loss = held_out_loss(weights, TaskTable(run.tasks("eval")), shifted)
        print(f"{label}: {loss:.2f} nats a token", flush=True)


if __name__ == "__main__":
    main()
