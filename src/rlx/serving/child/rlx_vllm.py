"""The process that holds vLLM. It imports nothing from rlx, which its interpreter need not have.

It is alone in its folder, which is first on the path of this process and of vLLM's workers.
"""

import os
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any


class WorkerExtension:
    """vLLM mixes this into each of its workers."""

    rlx_temperature = 1.0

    def rlx_set_up(self: Any, sigterm_ignored: bool) -> None:
        from vllm.model_executor.layers.logits_processor import LogitsProcessor

        # vLLM reports log-probabilities before temperature, or after top-k and top-p. With the temperature
        # inside the model, the first kind is the one that the trainer computes.
        def temper(module: Any, inputs: Any, logits: Any) -> Any:
            if logits is None or self.rlx_temperature == 1:
                return logits
            return logits.float() / self.rlx_temperature

        (last_layer,) = self.rlx_modules(LogitsProcessor)
        last_layer.register_forward_hook(temper)
        if sigterm_ignored:
            # Slurm's warning reaches every process, and a worker's own handler would end it mid-stage.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)

    def rlx_set_temperature(self, temperature: float) -> None:
        self.rlx_temperature = temperature

    def rlx_load(self: Any, weights: str) -> None:
        from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

        self.reload_weights(weights_path=weights)
        # The reload skips a tied head. It shares the new embedding, but its packed copy is still the old one.
        for head in self.rlx_modules(ParallelLMHead):
            head.quant_method.process_weights_after_loading(head)

    def rlx_modules(self: Any, kind: type) -> list[Any]:
        return [module for module in self.get_model().modules() if isinstance(module, kind)]


class VllmEngine:
    def __init__(self, arguments: dict[str, Any]) -> None:
        sigterm_ignored = signal.getsignal(signal.SIGTERM) == signal.SIG_IGN
        from vllm import LLM
        from vllm.platforms import current_platform

        self._llm = LLM(
            **{"disable_log_stats": True} | arguments,
            skip_tokenizer_init=True,
            # Otherwise the checkpoint's generation_config.json would add its own filters and penalties.
            generation_config="vllm",
            logprobs_mode="raw_logprobs",
            worker_extension_cls="rlx_vllm.WorkerExtension",
            enable_sleep_mode=current_platform.is_sleep_mode_available(),
        )
        self._llm.collective_rpc("rlx_set_up", args=(sigterm_ignored,))
        self._asleep: list[str] = []
        self._parameters: dict[str, Any] = {}
        self._running: set[str] = set()

    def begin(self, temperature: float, **filters: Any) -> None:
        """What follows is drawn with these settings, and shares the prefix cache."""
        self._abort(*self._running)
        self._wake("weights", "kv_cache")
        # Cached keys may be those of older weights.
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM could not empty its prefix cache")
        self._llm.collective_rpc("rlx_set_temperature", args=(temperature or 1.0,))
        self._parameters = {"temperature": 1.0 if temperature else 0.0, **filters}

    def step(
        self, add: list[tuple[str, list[int], int, int]], abort: list[str], steps: int
    ) -> dict[str, tuple[list[int], list[float]]]:
        """Each request's new tokens and log-probabilities, after `steps` or as soon as one has finished.

        `add` has each new request's name, prompt, seed and budget.
        """
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        engine = self._llm.llm_engine
        self._abort(*abort)
        for name, prompt, seed, budget in add:
            parameters = SamplingParams(
                seed=seed,
                max_tokens=budget,
                logprobs=0,
                # Only rlx's stop ids count.
                ignore_eos=True,
                detokenize=False,
                output_kind=RequestOutputKind.DELTA,
                **self._parameters,
            )
            engine.add_request(name, {"prompt_token_ids": prompt}, parameters)
            self._running.add(name)
        results: dict[str, tuple[list[int], list[float]]] = {}
        running = len(self._running)
        for _ in range(steps):
            for output in engine.step():
                (tokens, logprobs), (new,) = results.setdefault(output.request_id, ([], [])), output.outputs
                if new.finish_reason not in (None, "stop", "length"):
                    raise RuntimeError(f"a request ended with {new.finish_reason!r}")
                for token, scores in zip(new.token_ids, new.logprobs or [], strict=True):
                    tokens.append(token)
                    logprobs.append(scores[token].logprob)
                if output.finished:
                    self._running.remove(output.request_id)
            if len(self._running) < running:
                break
        return results

    def load(self, weights: str) -> None:
        self._abort(*self._running)
        self._wake("weights")
        self._llm.collective_rpc("rlx_load", args=(weights,))

    def rest(self) -> None:
        self._abort(*self._running)
        if "weights" not in self._asleep:
            # vLLM cannot fall asleep again from half awake.
            self._wake("kv_cache")
            # Level 1 keeps the weights in the host's memory, since the next call need not bring new ones.
            self._llm.sleep(level=1)
            self._asleep = ["weights", "kv_cache"]

    def _abort(self, *names: str) -> None:
        if running := self._running.intersection(names):
            self._llm.llm_engine.abort_request(list(running))
            self._running -= running

    def _wake(self, *parts: str) -> None:
        if tags := [part for part in parts if part in self._asleep]:
            self._llm.wake_up(tags=tags)
            self._asleep = [part for part in self._asleep if part not in tags]


def serve(link: Connection) -> None:
    start = link.recv()
    os.chdir(start["folder"])
    engine = VllmEngine(start["arguments"])
    link.send({"result": None})
    while True:
        message = link.recv()
        link.send({"result": getattr(engine, message.pop("call"))(**message)})


if __name__ == "__main__":
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    try:
        serve(connection)
    except Exception as error:
        traceback.print_exc()
        connection.send({"error": f"{type(error).__name__}: {error}"})
    # Tearing vLLM down may hang. The parent kills what is left.
    os._exit(1)
