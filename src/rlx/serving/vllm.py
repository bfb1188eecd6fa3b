"""vLLM, in a child process that may have another interpreter."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from rlx.errors import RlxError, require
from rlx.models.checkpoint import HEAD, Checkpoint, read_checkpoint
from rlx.models.request import budgets_for, check_prompts, seeds_for
from rlx.processes import Child, environment_without_rank
from rlx.sampling.decoding import Decoding
from rlx.serving.config import EngineConfig, stated_context
from rlx.training.lora import merge
from rlx.trajectory import Completion

SCRIPT = Path(__file__).parent / "child" / "rlx_vllm.py"
_POLL_S = 0.02


class VllmSampler:
    policy = None

    def __init__(
        self, weights: Path, engine: EngineConfig, dtype: str, max_tokens: int, gpus: Sequence[int]
    ) -> None:
        """`dtype` is float32 or bfloat16."""
        self._checkpoint = read_checkpoint(weights)
        self._max_tokens = min(max_tokens, stated_context(self._checkpoint.config) or max_tokens)
        python = engine.interpreter()
        with _whole_model(self._checkpoint) as folder:
            self._child = Child("vLLM", [python, "-u", str(SCRIPT)], child_environment(python, gpus))
            self._call(
                **engine.options,
                model=folder,
                dtype=dtype,
                max_model_len=self._max_tokens,
                tensor_parallel_size=engine.tensor_parallel,
                gpu_memory_utilization=engine.memory_share,
            )

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        decoding: Decoding,
        *,
        seeds: Sequence[int] | None = None,
        concurrency: int = 256,
        budgets: Sequence[int] | None = None,
        interrupted: Callable[[], bool] = lambda: False,
    ) -> list[Completion]:
        check_prompts(prompts, decoding, "autoregressive", self._checkpoint.vocabulary)
        require(concurrency >= 1, "concurrency", concurrency, "at least 1")
        budgets = budgets_for(len(prompts), decoding, budgets)
        longest = max(
            (len(prompt) + budget for prompt, budget in zip(prompts, budgets, strict=True)), default=0
        )
        if longest > self._max_tokens:
            raise RlxError(
                f"A prompt and its completion may reach {longest} tokens, and so exceed the "
                f"{self._max_tokens} that vLLM holds. Lower max_new_tokens or max_prompt_tokens."
            )
        stop_ids = self._checkpoint.stop_ids(decoding)
        results = self._call(
            interrupted,
            call="generate",
            prompts=[list(map(int, prompt)) for prompt in prompts],
            # vLLM reads -1 as no seed.
            seeds=[int(seed) % 2**63 for seed in seeds_for(len(prompts), decoding, seeds)],
            budgets=list(budgets),
            concurrency=concurrency,
            temperature=decoding.temperature,
            top_k=decoding.top_k,
            top_p=decoding.top_p,
            stop_token_ids=stop_ids,
        )
        if not all(math.isfinite(sum(logprobs)) for _, logprobs in results):
            raise RlxError(
                "vLLM gave non-finite log-probabilities. The weights are damaged or training diverged: "
                "check the checkpoint, or lower trainer.lr."
            )
        return [
            Completion(
                tokens=tokens,
                logprobs=logprobs,
                step_map=list(range(1, len(tokens) + 1)),
                stop_reason="stop" if tokens and tokens[-1] in stop_ids else "length",
            )
            for tokens, logprobs in results
        ]

    def load(self, weights: Path) -> None:
        checkpoint = read_checkpoint(weights)
        # vLLM only warns about a missing tensor, and keeps the old one.
        if _body(checkpoint) != _body(self._checkpoint):
            raise RlxError(f"{weights} has other tensors than the model that vLLM runs. Give its own.")
        with _whole_model(checkpoint) as folder:
            self._call(call="load", weights=folder)

    def rest(self) -> None:
        self._call(call="rest")

    def close(self) -> None:
        self._child.kill()

    def _call(self, interrupted: Callable[[], bool] = lambda: False, /, **message: Any) -> Any:
        if self._child.link.closed:
            raise RlxError("vLLM is not running: it was closed, or it failed before.")
        # What this process only caches on a GPU is not free to the child.
        torch.cuda.empty_cache()
        try:
            self._child.send(**message)
            told = False
            while (reply := self._child.receive(_POLL_S)) is None:
                if not told and (told := interrupted()):
                    self._child.send(call="interrupt")
        except BaseException:
            # A reply that is still on its way would be taken for that of the next call.
            self.close()
            raise
        return reply["result"]


@contextmanager
def _whole_model(checkpoint: Checkpoint) -> Iterator[str]:
    if not checkpoint.adapter:
        yield str(checkpoint.folder)
        return
    with TemporaryDirectory(prefix="rlx-merged-") as folder:
        merge(checkpoint.folder, Path(folder))
        yield folder


def _body(checkpoint: Checkpoint) -> set[str]:
    """The names of its tensors. A tied head may be stored or not."""
    names = {name for shard in checkpoint.shards.values() for name in shard}
    return names - {HEAD} if checkpoint.config.get("tie_word_embeddings") else names


def child_environment(python: str, gpus: Sequence[int]) -> dict[str, str]:
    defaults = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_LOGGING_LEVEL": "WARNING", "VLLM_NO_USAGE_STATS": "1"}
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
