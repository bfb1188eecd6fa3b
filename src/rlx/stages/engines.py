"""The samplers and the judge that a rank keeps in memory between stages. Methods are collective."""

import logging
import socket
from functools import cache
from pathlib import Path

from rlx.config.schema import Config
from rlx.config.sources import JUDGE
from rlx.config.team import Agent
from rlx.errors import RlxError
from rlx.estimates.memory import JobShape, gpu_with_samplers
from rlx.estimates.sizes import model_sizes
from rlx.models.checkpoint import read_checkpoint
from rlx.serving.judge import Judge, open_judge
from rlx.serving.sampler import Sampler, open_sampler, uses_vllm
from rlx.stages.devices import has_gpu
from rlx.stages.files import RunFiles
from rlx.stages.model_store import ModelStore
from rlx.stages.trainers import TrainerCache
from rlx.world import World

log = logging.getLogger(__name__)

# Of a GPU's memory. The rest allows for fragmentation, and for the estimate's error.
_USABLE_SHARE = 0.85


class InferenceEngines:
    def __init__(
        self, cfg: Config, world: World, files: RunFiles, models: ModelStore, trainers: TrainerCache
    ) -> None:
        self._cfg, self._world, self._run, self._clock = cfg, world, files.run, files.clock
        self._models, self._trainers = models, trainers
        # Each by its role, with the weights that it holds. None on a rank that is no driver.
        self._samplers: dict[str, tuple[Path, Sampler | None]] = {}
        self._judge: Judge | None = None
        self._has_room = cache(self._fits_on_gpu)

    def drivers(self, weights: list[Path]) -> list[int]:
        """The ranks that run engines. Under tensor parallelism, the others lend them their GPUs."""
        engine, world = self._cfg.engine, self._world
        families = (read_checkpoint(self._models.written(folder)).family for folder in weights)
        if engine.tensor_parallel == 1 or not any(uses_vllm(engine, each, has_gpu()) for each in families):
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

    def sampler(self, role: str, agent: Agent, weights: Path, drivers: list[int]) -> Sampler | None:
        """The role's own copy of `weights`, which a trainer hands over in memory where it can."""
        held, sampler = self._samplers.get(role, (None, None))
        self.rest(but=sampler)
        if held == weights:
            return sampler
        with self._clock.loading():
            copied = self._trainers.copy_weights(weights, sampler.policy if sampler else None)
            if sampler and not copied:
                sampler.load(self._models.written(weights))
            elif not sampler and self._world.rank in drivers:
                has_gpu()
                longest = self._cfg.longest_sequence(agent)
                # The estimate knows of no comparator.
                has_room = self._has_room if role == agent.name else lambda: False
                sampler = open_sampler(
                    self._models.written(weights),
                    self._cfg.engine,
                    agent.model.dtype,
                    max_tokens=longest,
                    has_room=has_room,
                )
        self._samplers[role] = weights, sampler
        return sampler

    def judge(self) -> tuple[Judge | None, list[int]]:
        """This rank's judge if it runs one, and the ranks that do."""
        weights = self._models.source(JUDGE) if JUDGE in self._models.sources else None
        drivers = self.drivers([weights] if weights else [])
        if weights:
            self.rest(but=self._judge)
        if self._judge is None and self._world.rank in drivers:
            if weights:
                has_gpu()
            with self._clock.loading():
                self._judge = open_judge(self._cfg.judge, weights, self._cfg.engine)
        return self._judge, drivers

    def rest(self, but: Sampler | Judge | None = None) -> None:
        """Free the GPU for one engine, or for training. Not collective."""
        for engine in self._open():
            if engine is not but:
                engine.rest()

    def close(self) -> None:
        for engine in self._open():
            engine.close()

    def _fits_on_gpu(self) -> bool:
        import torch

        sizes = model_sizes(self._cfg, self._run.pins.models)
        assert sizes
        need = gpu_with_samplers(self._cfg, sizes, JobShape(1, self._world.size, 1, on_gpu=True))
        room = _USABLE_SHARE * (torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved())
        where = "stay on the GPU" if need <= room else "wait on the host"
        log.info("Idle samplers %s: with them it may need %.0f of %.0f GB.", where, need / 1e9, room / 1e9)
        return need <= room

    def _open(self) -> list[Sampler | Judge]:
        engines = [*(sampler for _, sampler in self._samplers.values()), self._judge]
        return [engine for engine in engines if engine is not None]
