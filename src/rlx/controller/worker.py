"""The process of one sampler: `python -m rlx.controller.worker LINK`."""

import os
import sys
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from rlx.environments.pool import EnvironmentPool
from rlx.errors import RlxError
from rlx.models.tokenizer import Tokenizer
from rlx.plugins import Sources
from rlx.rewards.config import SandboxConfig
from rlx.rollout.episodes import EpisodeRules
from rlx.rollout.generation import sample_groups
from rlx.rollout.scheduler import play_groups
from rlx.sampling.decoding import Decoding
from rlx.serving.config import EngineConfig
from rlx.serving.sampler import open_sampler
from rlx.trajectory import Trajectory


@dataclass(frozen=True, kw_only=True)
class WorkerSettings:
    tokenizer: Tokenizer
    engine: EngineConfig
    dtype: str
    # The most tokens of a prompt with its completion.
    longest: int
    decoding: Decoding
    concurrency: int
    # Whether new weights cut a generation short, or wait for its end.
    interrupt: bool
    # With an environment: how its episodes go, and the text of its files.
    episodes: EpisodeRules | None
    sources: Sources
    sandbox: SandboxConfig


class RolloutWorker:
    """Tokens are stamped here, where the weights change, so that no update can race a stamp."""

    def __init__(
        self, link: Connection, settings: WorkerSettings, weights: Path, version: int, gpus: list[int]
    ) -> None:
        self._link, self._settings, self.version = link, settings, version
        if gpus:
            import torch

            torch.cuda.set_device(gpus[0])
        self._sampler = open_sampler(
            weights, settings.engine, settings.dtype, max_tokens=settings.longest, gpus=gpus
        )
        if settings.episodes:
            self._environments = EnvironmentPool(settings.episodes.cfg, settings.sources, settings.sandbox)
        link.send({"version": version})

    def handle_message(self) -> None:
        match self._link.recv():
            case {"weights": weights, "version": version}:
                self._sampler.load(weights)
                self.version = version
                self._link.send({"version": version})
            case {"requests": requests}:
                self._link.send({"sampled": self._sample(requests)})
            case unknown:
                raise ValueError(f"A rollout worker takes no message like {unknown!r}.")

    def _sample(self, requests: list[Any]) -> list[list[Trajectory]]:
        own, sampler = self._settings, self._sampler
        if own.episodes:
            return play_groups(
                requests, own.episodes, self._environments, sampler, weights=self, concurrency=own.concurrency
            )
        return sample_groups(
            requests, sampler, own.tokenizer, own.decoding, weights=self, concurrency=own.concurrency
        )

    def update_is_waiting(self) -> bool:
        # Only new weights are sent to a busy worker.
        return self._settings.interrupt and self._link.poll()

    def apply_update(self) -> None:
        self.handle_message()


def serve(link: Connection) -> None:
    try:
        worker = RolloutWorker(link, **link.recv())
        while True:
            worker.handle_message()
    except (EOFError, ConnectionError):
        return
    except RlxError as error:
        link.send({"error": str(error)})
    except Exception as error:
        traceback.print_exc()
        link.send({"error": f"{type(error).__name__}: {error}"})


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
    os._exit(1)
