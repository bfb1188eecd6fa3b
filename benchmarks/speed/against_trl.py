"""What the rows that time TRL's GRPOTrainer share."""

from typing import TYPE_CHECKING, Any

import torch
from transformers import TrainerCallback

from .measure import Bench, Cost, clock, cost_of
from .runs import ResidentRun
from .workloads import GROUP

if TYPE_CHECKING:
    from trl import GRPOConfig

# Too small to change what the model writes while it is being timed.
RATE = 1e-9


class TakeTurns(TrainerCallback):
    """Times each of TRL's steps, and after it an epoch of rlx's."""

    def __init__(self, run: ResidentRun) -> None:
        self._run = run
        self.ours: list[Cost] = []
        self.theirs: list[Cost] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._start = clock()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.theirs.append(Cost(clock() - self._start, 0, 0))
        self.ours.append(cost_of(self._run.next_epoch))


def trl_settings(bench: Bench, tasks: int, **own: Any) -> "GRPOConfig":
    """Each step samples and trains on a group for each of `tasks`."""
    from trl import GRPOConfig

    gpu, count = torch.cuda.is_available(), tasks * GROUP
    at_once = min(count, bench.size.trl_sequences_at_once)
    return GRPOConfig(
        output_dir=str(bench.folder / "trl"),
        num_generations=GROUP,
        per_device_train_batch_size=at_once,
        gradient_accumulation_steps=count // at_once,
        learning_rate=RATE,
        loss_type="grpo",
        # As rlx does on each device.
        use_cpu=not gpu,
        bf16=bench.size.dtype == "bfloat16",
        activation_checkpointing=gpu,
        pad_to_multiple_of=None,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **own,
    )
