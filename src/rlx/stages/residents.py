"""The models that a rank keeps in memory from stage to stage. Every method is collective."""

import logging
import os
import socket
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlx.config.sources import JUDGE
from rlx.config.team import Agent
from rlx.errors import RlxError
from rlx.models.checkpoint import read_checkpoint
from rlx.runs.publish import is_published, publishing
from rlx.serving.judge import Judge, open_judge
from rlx.serving.sampler import Sampler, open_sampler, uses_vllm
from rlx.stages.context import Context
from rlx.training.config import TrainerConfig

if TYPE_CHECKING:
    from rlx.training.scorer import Scorer
    from rlx.training.trainer import Trainer

log = logging.getLogger(__name__)
# Every model that a stage trains, by its folder in a checkpoint.
Learners = dict[str, "Trainer"]


class Residents:
    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        # Each by its role, with the weights that it holds.
        self._engines: dict[str, tuple[Path | None, Any]] = {}
        self._frozen: dict[str, tuple[Path, Scorer]] = {}
        # With the epoch that they have reached.
        self._learners: tuple[int, Learners] | None = None

    def drivers(self, weights: list[Path]) -> list[int]:
        """The ranks that run engines. Under tensor parallelism, the others lend them their GPUs."""
        engine, world = self._ctx.cfg.engine, self._ctx.world
        families = {read_checkpoint(folder).family for folder in weights}
        if engine.tensor_parallel == 1 or not any(uses_vllm(engine, each, _has_gpu()) for each in families):
            return list(range(world.size))
        import torch

        # What a lender only caches is not free to vLLM.
        torch.cuda.empty_cache()
        hosts = world.gather(socket.gethostname())
        if any(hosts.count(host) % engine.tensor_parallel for host in hosts):
            raise RlxError(
                f"engine.tensor_parallel={engine.tensor_parallel} must divide each node's sampling ranks. "
                f"{hosts[0]} has {hosts.count(hosts[0])}. Set launcher.sample.gpus_per_node to a multiple."
            )
        return [
            rank for rank, host in enumerate(hosts) if hosts[:rank].count(host) % engine.tensor_parallel == 0
        ]

    def sampler(self, role: str, agent: Agent, weights: Path, drives: bool) -> Sampler | None:
        """The role's own copy of `weights`, which a trainer hands over in memory where it can."""
        ctx = self._ctx
        held, sampler = self._engines.get(role, (None, None))
        self.rest(but=sampler)
        if held == weights:
            return sampler
        epoch, learners = self._learners or (-1, {})
        at_hand = weights == ctx.run.weights(epoch) / agent.folder
        with ctx.clock.loading():
            if ctx.world.any(at_hand and sampler is not None and sampler.policy is not None):
                learners[agent.folder].copy_weights_to(sampler.policy if sampler else None)
            elif sampler:
                sampler.load(weights)
            elif drives:
                _has_gpu()
                longest = ctx.cfg.longest_sequence(agent)
                sampler = open_sampler(weights, ctx.cfg.engine, agent.model.dtype, max_tokens=longest)
        self._engines[role] = weights, sampler
        return sampler

    def judge(self) -> tuple[Judge | None, list[int]]:
        """This rank's judge if it runs one, and the ranks that do."""
        ctx = self._ctx
        weights = ctx.source(JUDGE) if JUDGE in ctx.sources else None
        drivers = self.drivers([weights] if weights else [])
        if JUDGE not in self._engines and ctx.world.rank in drivers:
            if weights:
                _has_gpu()
                self.rest()
            with ctx.clock.loading():
                self._engines[JUDGE] = weights, open_judge(ctx.cfg.judge, weights, ctx.cfg.engine)
        judge = self._engines.get(JUDGE, (None, None))[1]
        if weights:
            self.rest(but=judge)
        return judge, drivers

    def rest(self, but: Sampler | Judge | None = None) -> None:
        """Free the GPU for one engine, or for training. Not collective."""
        for _, engine in self._engines.values():
            if engine is not None and engine is not but:
                engine.rest()

    def frozen(self, purpose: str, weights: Path, dtype: str, scalar_head: bool = False) -> "Scorer":
        from rlx.training.scorer import Scorer

        if purpose not in self._frozen or self._frozen[purpose][0] != weights:
            # Let go of the old one first, so that the device never holds two.
            self._frozen.pop(purpose, None)
            with self._ctx.clock.loading():
                scorer = Scorer(
                    weights, self._ctx.cfg.trainer, self._ctx.world, dtype, scalar_head=scalar_head
                )
            self._frozen[purpose] = weights, scorer
        return self._frozen[purpose][1]

    def trainer(
        self, weights: Path, state: Path | None, settings: TrainerConfig, dtype: str, **options: Any
    ) -> "Trainer":
        from rlx.training.trainer import Trainer

        with self._ctx.clock.loading():
            _has_gpu()
            trainer = Trainer(weights, settings, self._ctx.world, dtype, **options)
            if state:
                trainer.load_state(state)
        return trainer

    def take_learners(self, epoch: int, load: Callable[[], Learners]) -> Learners:
        """The learners as they were after `epoch`, for the caller to change."""
        held, self._learners = self._learners, None
        return held[1] if held and held[0] == epoch else load()

    def hold_learners(self, epoch: int, learners: Learners) -> None:
        self._learners = epoch, learners

    def save_state(self) -> None:
        """Publish the optimiser state that is in memory, unless it is on disk already."""
        if self._learners:
            epoch, learners = self._learners
            target, world = self._ctx.run.state(epoch), self._ctx.world
            if not world.broadcast(is_published(target)):
                with publishing(target, world=world) as draft:
                    write_states(learners, draft)

    def close(self) -> None:
        for _, engine in self._engines.values():
            if engine is not None:
                engine.close()


def write_weights(learners: Learners, folder: Path) -> None:
    for name, trainer in learners.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        trainer.save_weights(folder / name)


def write_states(learners: Learners, folder: Path) -> None:
    for name, trainer in learners.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        trainer.save_state(folder / name)


@cache
def _has_gpu() -> bool:
    """A rank that was given GPUs must not quietly spend days on the CPU beside them."""
    import torch

    given = os.environ.get("CUDA_VISIBLE_DEVICES")
    if given == "" or torch.cuda.is_available():
        return torch.cuda.is_available()
    if Path("/dev/nvidiactl").exists():
        raise RlxError(
            f"This machine has an NVIDIA driver, but torch {torch.__version__} cannot use CUDA. Install a "
            "torch that matches the driver, or set launcher.gpus_per_node=0 to run on the CPU."
        )
    if given:
        log.warning("Running on the CPU: GPUs were assigned (%s), but this machine has no driver.", given)
    return False
