"""The process of one sampler: `python -m rlx.controller.worker LINK`."""

import os
import sys
import traceback
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

from rlx.errors import RlxError
from rlx.sampling.decoding import Decoding
from rlx.seeds import derive_seed
from rlx.serving.config import EngineConfig
from rlx.serving.sampler import open_sampler
from rlx.trajectory import Completion


@dataclass(frozen=True, kw_only=True)
class Setup:
    engine: EngineConfig
    dtype: str
    max_prompt_tokens: int
    decoding: Decoding
    concurrency: int
    # Whether new weights cut a generation short, or wait for its end.
    interrupt: bool


@dataclass
class _Sequence:
    prompt: list[int]
    seed: int
    completion: Completion = field(default_factory=lambda: Completion(tokens=[]))
    versions: list[int] = field(default_factory=list)

    def extend(self, more: Completion, version: int) -> None:
        old, steps = self.completion, max(self.completion.step_map, default=0)
        self.completion = Completion(
            tokens=old.tokens + more.tokens,
            logprobs=old.logprobs + more.logprobs,
            step_map=old.step_map + [steps + step for step in more.step_map],
            stop_reason=more.stop_reason,
            tail_tokens=more.tail_tokens,
            tail_step_map=[steps + step for step in more.tail_step_map],
        )
        self.versions += [version] * len(more.tokens)

    def next_seed(self) -> int:
        """A continuation must not use its beginning's random numbers again."""
        return derive_seed(self.seed, len(self.versions))


class Worker:
    def __init__(self, link: Connection, setup: Setup, weights: Path, version: int, gpus: list[int]) -> None:
        self._link, self._setup, self._version = link, setup, version
        if gpus:
            import torch

            torch.cuda.set_device(gpus[0])
        longest = setup.max_prompt_tokens + setup.decoding.max_new_tokens
        self._sampler = open_sampler(weights, setup.engine, setup.dtype, max_tokens=longest, gpus=gpus)
        link.send({"version": version})

    def obey(self) -> None:
        message = self._link.recv()
        if "weights" in message:
            self._sampler.load(message["weights"])
            self._version = message["version"]
            self._link.send({"version": self._version})
        else:
            sequences = [_Sequence(*pair) for pair in zip(message["prompts"], message["seeds"], strict=True)]
            self._sample(sequences)
            self._link.send({"sampled": [(item.completion, item.versions) for item in sequences]})

    def _sample(self, sequences: list[_Sequence]) -> None:
        """Tokens are stamped here, where the weights change, so that no update can race a stamp."""
        setup, limit = self._setup, self._setup.decoding.max_new_tokens
        while True:
            pieces = self._sampler.generate(
                [item.prompt + item.completion.tokens for item in sequences],
                setup.decoding,
                seeds=[item.next_seed() for item in sequences],
                concurrency=setup.concurrency,
                budgets=[limit - len(item.versions) for item in sequences],
                # Only new weights are sent to a busy worker.
                interrupted=lambda: setup.interrupt and self._link.poll(),
            )
            for item, piece in zip(sequences, pieces, strict=True):
                item.extend(piece, self._version)
            sequences = [
                item
                for item in sequences
                if item.completion.stop_reason == "length" and len(item.versions) < limit
            ]
            if not sequences:
                return
            assert self._link.poll(), "the sampler left a completion unfinished"
            self.obey()


def serve(link: Connection) -> None:
    try:
        worker = Worker(link, **link.recv())
        while True:
            worker.obey()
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
