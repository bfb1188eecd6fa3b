"""vLLM, in a child process that may have another interpreter."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from rlx.errors import RlxError, require
from rlx.models.checkpoint import HEAD, Checkpoint, read_checkpoint
from rlx.models.merging import write_whole
from rlx.models.request import budgets_for, seeds_for
from rlx.models.tokenizer import Tokenizer
from rlx.processes import Child, environment_without_rank
from rlx.sampling.decoding import Decoding
from rlx.serving.config import EngineConfig, stated_context
from rlx.serving.vllm_stream import VllmStream
from rlx.trajectory import Completion

SCRIPT = Path(__file__).parent / "child" / "rlx_vllm.py"
_POLL_S = 0.1


class VllmSampler:
    policy = None

    def __init__(
        self, weights: Path, engine: EngineConfig, dtype: str, max_tokens: int, gpus: Sequence[int]
    ) -> None:
        """`dtype` is float32 or bfloat16."""
        self._checkpoint = read_checkpoint(weights)
        self._max_tokens = min(max_tokens, stated_context(self._checkpoint.config) or max_tokens)
        python = engine.interpreter()
        self._dtype = dtype
        # vLLM keeps what it compiles under the model's path, which is another in every epoch. So it
        # starts in a folder of its own, on a link whose name stays the same.
        self._folder = TemporaryDirectory(prefix="rlx-vllm-")
        link = Path(self._folder.name) / _stable_name(self._checkpoint)
        with _whole_model(self._checkpoint, dtype) as weights_folder:
            link.symlink_to(weights_folder)
            self._child = Child("vLLM", [python, "-u", str(SCRIPT)], child_environment(python, gpus))
            arguments = engine.options | {
                "model": link.name,
                "dtype": dtype,
                "max_model_len": self._max_tokens,
                "tensor_parallel_size": engine.tensor_parallel,
                "gpu_memory_utilization": engine.memory_share,
            }
            self._call(folder=self._folder.name, arguments=arguments)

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
        stream = self.stream(decoding, tokenizer, concurrency=concurrency, longest=self._max_tokens)
        count = len(prompts)
        requests = zip(
            prompts, seeds_for(count, decoding, seeds), budgets_for(count, decoding, budgets), strict=True
        )
        for key, request in enumerate(requests):
            stream.add(key, *request)
        finished: dict[int, Completion] = {}
        while len(finished) < count and not interrupted():
            finished |= stream.step()
        return [finished.get(key) or stream.unfinished[key] for key in range(count)]

    def stream(
        self, decoding: Decoding, tokenizer: Tokenizer, *, concurrency: int, longest: int
    ) -> VllmStream:
        require(concurrency >= 1, "concurrency", concurrency, "at least 1")
        return VllmStream(self._call, self._checkpoint, decoding, tokenizer, concurrency, self._max_tokens)

    def load(self, weights: Path) -> None:
        checkpoint = read_checkpoint(weights)
        # vLLM only warns about a missing tensor, and keeps the old one.
        if _body(checkpoint) != _body(self._checkpoint):
            raise RlxError(f"{weights} has other tensors than the model that vLLM runs. Give its own.")
        with _whole_model(checkpoint, self._dtype) as folder:
            self._call(call="load", weights=folder)

    def rest(self) -> None:
        self._call(call="rest")

    def close(self) -> None:
        self._child.kill()
        self._folder.cleanup()

    def _call(self, **message: Any) -> Any:
        if self._child.link.closed:
            raise RlxError("vLLM is not running: it was closed, or it failed before.")
        # What this process only caches on a GPU is not free to the child.
        torch.cuda.empty_cache()
        try:
            self._child.send(**message)
            while (reply := self._child.receive(_POLL_S)) is None:
                pass
        except BaseException:
            # A reply that is still on its way would be taken for that of the next call.
            self.close()
            raise
        return reply["result"]


@contextmanager
def _whole_model(checkpoint: Checkpoint, dtype: str) -> Iterator[str]:
    """Weights that vLLM need not round: it takes the nearest number, which loses what adapters learnt."""
    if not checkpoint.adapter and (dtype == "float32" or not checkpoint.is_merged):
        yield str(checkpoint.folder)
        return
    with TemporaryDirectory(prefix="rlx-merged-") as folder:
        write_whole(checkpoint, Path(folder), dtype)
        yield folder


def _stable_name(checkpoint: Checkpoint) -> str:
    """The same for every epoch of a run, and another for a model of another shape."""
    settings = sorted((key, value) for key, value in checkpoint.config.items() if "dtype" not in key)
    return f"model-{hashlib.sha256(repr(settings).encode()).hexdigest()[:16]}"


def _body(checkpoint: Checkpoint) -> set[str]:
    """The names of its tensors. A tied head may be stored or not."""
    names = {name for shard in checkpoint.shards.values() for name in shard}
    return names - {HEAD} if checkpoint.config.get("tie_word_embeddings") else names


def child_environment(python: str, gpus: Sequence[int]) -> dict[str, str]:
    defaults = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_LOGGING_LEVEL": "WARNING", "VLLM_NO_USAGE_STATS": "1"}
    # FlashInfer's sampler needs nvcc. Only vLLM's warm-up would use it, since every request here has a seed.
    defaults["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
    environment = defaults | environment_without_rank()
    # The script's folder must be on the path.
    environment.pop("PYTHONSAFEPATH", None)
    # The engine is stepped in the child itself, so that a call can end between any two tokens.
    environment["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    # A fork would inherit the link, and cannot use CUDA.
    environment["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
    if os.sep in python:
        # vLLM compiles kernels with tools from its own environment, such as ninja.
        environment["PATH"] = os.pathsep.join([str(Path(python).parent), *os.get_exec_path()])
    if gpus:
        visible = environment.get("CUDA_VISIBLE_DEVICES")
        names = [visible.split(",")[index].strip() if visible else str(index) for index in gpus]
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(names)
    return environment
