"""The two engines that sample, behind one interface. Importing this needs no torch."""

import logging
import shlex
import subprocess
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from rlx.errors import RlxError
from rlx.models.checkpoint import read_checkpoint
from rlx.models.family import Family
from rlx.models.tokenizer import Tokenizer
from rlx.sampling.decoding import Decoding
from rlx.serving.config import EngineConfig
from rlx.trajectory import Completion

if TYPE_CHECKING:
    from rlx.models.policy import Policy

log = logging.getLogger(__name__)

_FIND_VLLM = "import importlib.util, sys; sys.exit(0 if importlib.util.find_spec('vllm') else 3)"


class TurnStream(Protocol):
    """Takes a conversation's next prompt while others are decoded. It ends at the sampler's next call."""

    def add(self, key: int, prompt: Sequence[int], seed: int, budget: int) -> None:
        """`key` names the conversation, whose cache is kept from turn to turn where that is exact."""

    def step(self) -> dict[int, Completion]:
        """Decode a little further. Returns what has finished, by key. Something must be unfinished."""

    def forget(self, key: int) -> None:
        """The conversation has no further turn."""


class Sampler(Protocol):
    @property
    def policy(self) -> "Policy | None":
        """The model, awake, if it is in this process and so can be given weights in memory."""

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        decoding: Decoding,
        *,
        seeds: Sequence[int] | None = None,
        concurrency: int = 256,
        budgets: Sequence[int] | None = None,
        interrupted: Callable[[], bool] = lambda: False,
        tokenizer: Tokenizer = None,
    ) -> list[Completion]:
        """As `Policy.generate`."""

    def stream(
        self, decoding: Decoding, tokenizer: Tokenizer, *, concurrency: int, longest: int
    ) -> TurnStream:
        """`longest` bounds a prompt with its completion."""

    def load(self, weights: Path) -> None:
        """Take new weights of the same model. Their folder may be removed afterwards."""

    def rest(self) -> None:
        """Give up the GPU's memory until the next call."""

    def close(self) -> None: ...


def open_sampler(
    weights: Path,
    engine: EngineConfig,
    dtype: str,
    *,
    max_tokens: int,
    gpus: Sequence[int] | None = None,
    has_room: Callable[[], bool] = lambda: False,
) -> Sampler:
    """`max_tokens` bounds a prompt with its completion. `gpus` index this process's visible devices.

    By default the sampler takes the current GPU, or under tensor parallelism those from it onwards.
    `has_room` is as for `NativeSampler`.
    """
    import torch

    from rlx.models.network import choose_device, choose_dtype
    from rlx.serving.native import NativeSampler
    from rlx.serving.vllm import VllmSampler

    family = read_checkpoint(weights).family
    engine.check_family(family)
    device = choose_device()
    if not uses_vllm(engine, family, gpus_present=device.type == "cuda"):
        return NativeSampler(weights, dtype, gpus, has_room)
    if device.type == "cuda":
        gpus = gpus or range(device.index, device.index + engine.tensor_parallel)
        if max(gpus) >= torch.cuda.device_count():
            raise RlxError(
                f"vLLM needs GPUs {list(gpus)}, but this process sees {torch.cuda.device_count()}. Lower "
                "engine.tensor_parallel, or give each task all of its node's GPUs."
            )
    else:
        gpus = []
    log.info("Starting vLLM.")
    precision = str(choose_dtype(dtype, device)).removeprefix("torch.")
    return VllmSampler(weights, engine, precision, max_tokens, gpus)


def uses_vllm(engine: EngineConfig, family: Family, gpus_present: bool) -> bool:
    if engine.name != "auto":
        return engine.name == "vllm"
    return family.runs_on_vllm and gpus_present and _has_vllm(engine.interpreter())


def check_engine(
    engine: EngineConfig,
    family: Family,
    key: str = "engine",
    *,
    container: Sequence[str] = (),
    python: str | None = None,
) -> None:
    """Refuse an engine that cannot start. `container` and `python` are what the ranks will run under."""
    engine.check(key)
    engine.check_family(family, key)
    needed = engine.name == "vllm" or (engine.name == "auto" and engine.python and family.runs_on_vllm)
    command = (*container, engine.interpreter(python))
    if needed and not _has_vllm(*command):
        raise RlxError(
            f"vLLM is not installed for {shlex.join(command)}. Install it in a virtual environment of its "
            f"own and give that one's interpreter as {key}.python, or set {key}.name=rlx."
        )


@cache
def _has_vllm(*python: str) -> bool:
    try:
        done = subprocess.run(
            [*python, "-P", "-c", _FIND_VLLM], stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
    except OSError as error:
        raise RlxError(
            f"Cannot run {python[0]} to look for vLLM: {error.strerror}. Check the path."
        ) from error
    if done.returncode not in (0, 3):
        raise RlxError(f"Cannot run {shlex.join(python)} to look for vLLM: {done.stderr.strip()[-500:]}")
    return done.returncode == 0
