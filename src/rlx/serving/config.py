"""Settings of the engine that samples, and of the judge."""

import math
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from rlx.errors import RlxError, require, require_choice
from rlx.models.config import ModelConfig
from rlx.models.family import Family
from rlx.sampling.decoding import Decoding

ENGINES = ("auto", "rlx", "vllm")
# These change where or how fast the work is done, so a run's identity leaves them out.
ENGINE_RESOURCE_KEYS = ("tensor_parallel", "python", "memory_share")
JUDGE_RESOURCE_KEYS = ("url", "key_variable", "concurrency", "timeout_s", "retries", "try_first")

# Arguments of vllm.LLM that rlx sets, or that would make it sample from something other than the policy.
_OUR_OPTIONS = (
    *("model", "dtype", "max_model_len", "tensor_parallel_size", "gpu_memory_utilization"),
    *("skip_tokenizer_init", "generation_config", "override_generation_config", "logprobs_mode"),
    *("worker_extension_cls", "enable_sleep_mode", "load_format", "quantization", "speculative_config"),
    *("pipeline_parallel_size", "data_parallel_size"),
)
# The names whose values are hidden wherever settings are saved.
_SECRET_VARIABLE = re.compile(r"([A-Z_][A-Z0-9_]*)?(KEY|TOKEN|SECRET|PASSWORD)")


@dataclass(kw_only=True)
class EngineConfig:
    # rlx or vllm. auto takes vLLM for an autoregressive model, where it is installed and there is a GPU.
    name: str = "auto"
    # GPUs of one node that share each vLLM model.
    tensor_parallel: int = 1
    # The interpreter that has vLLM, whose wheels pin their own torch. None is the one that runs rlx.
    python: str | None = None
    # The share of a GPU's memory that vLLM takes while it is awake.
    memory_share: float = 0.6
    # More arguments for vllm.LLM, such as enforce_eager: true.
    options: dict[str, Any] = field(default_factory=dict)

    def check(self, key: str = "engine") -> None:
        require_choice(f"{key}.name", self.name, ENGINES)
        require(self.tensor_parallel >= 1, f"{key}.tensor_parallel", self.tensor_parallel, "at least 1")
        shares = self.tensor_parallel == 1 or self.name != "rlx"
        require(shares, f"{key}.tensor_parallel", self.tensor_parallel, f"1 with {key}.name=rlx")
        require(self.python != "", f"{key}.python", self.python, "the path of an interpreter, or null")
        require(0 < self.memory_share <= 1, f"{key}.memory_share", self.memory_share, "above 0 and at most 1")
        for name, value in self.options.items():
            if name == "hf_token":
                raise RlxError(
                    f"{key}.options.hf_token would be saved with the run. Export HF_TOKEN instead."
                )
            require(name not in _OUR_OPTIONS, f"{key}.options.{name}", value, "left to rlx")

    def interpreter(self, default: str | None = None) -> str:
        return str(Path(self.python).expanduser()) if self.python else default or sys.executable

    def check_family(self, family: Family, key: str = "engine") -> None:
        if self.name == "vllm" and not family.runs_on_vllm:
            raise RlxError(f"vLLM runs no diffusion model. Set {key}.name=auto.")


def stated_context(config: dict[str, Any]) -> int | None:
    """The longest sequence that a model's config.json says it was made for."""
    config = config.get("text_config") or config
    return config.get("max_position_embeddings") or config.get("n_positions")


def _judge_model() -> ModelConfig:
    return ModelConfig(name="judge", architecture="qwen2", max_prompt_tokens=5000)


@dataclass(kw_only=True)
class JudgeConfig:
    """The model that scores reasoning, or gives expert feedback."""

    # An autoregressive model that rlx runs.
    model: ModelConfig = field(default_factory=_judge_model)
    # Or the base URL of an OpenAI-compatible endpoint, which usually ends in /v1.
    url: str | None = None
    # What the endpoint calls its model.
    served_model: str | None = None
    # The name of the environment variable with the endpoint's key. None sends no key.
    key_variable: str | None = None
    temperature: float = 0.6
    top_p: float = 0.95
    # The longest reply.
    max_new_tokens: int = 10000
    # Questions that one rank has open at once.
    concurrency: int = 32
    # Seconds to wait for one whole reply from the endpoint.
    timeout_s: float = 600.0
    # Further tries after a time-out, a lost connection, a rate limit or a server error.
    retries: int = 8
    # Ask the endpoint one short question before anything is queued.
    try_first: bool = True

    @property
    def decoding(self) -> Decoding:
        return Decoding(max_new_tokens=self.max_new_tokens, temperature=self.temperature, top_p=self.top_p)

    def check(self, key: str = "judge") -> None:
        self.model.check(f"{key}.model")
        self.decoding.check(key)
        is_causal = not self.model.family.is_diffusion
        require(is_causal, f"{key}.model.architecture", self.model.architecture, "an autoregressive one")
        require(self.concurrency >= 1, f"{key}.concurrency", self.concurrency, "at least 1")
        require(0 < self.timeout_s < math.inf, f"{key}.timeout_s", self.timeout_s, "above 0")
        require(self.retries >= 0, f"{key}.retries", self.retries, "0 or more")
        # This message and the URL's do not repeat the value, which may be the key.
        if self.key_variable is not None and not _SECRET_VARIABLE.fullmatch(self.key_variable):
            raise RlxError(
                f"{key}.key_variable must be the name of an environment variable, not the key itself: "
                "in capitals, and ending in KEY, TOKEN, SECRET or PASSWORD."
            )
        if self.url is not None:
            _check_url(self.url, key)
            require(self.served_model, f"{key}.served_model", self.served_model, "the model's name there")
            require(self.model.path is None, f"{key}.model.path", self.model.path, f"null with {key}.url")
        elif self.served_model or self.key_variable:
            raise RlxError(f"{key}.served_model and {key}.key_variable concern an endpoint. Set {key}.url.")


def _check_url(url: str, key: str) -> None:
    if set("@?#") & set(url):
        raise RlxError(
            f"{key}.url must hold no user, password or query, since it is saved with the run. "
            f"Put the key in an environment variable, and name that in {key}.key_variable."
        )
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or re.search(r"\s", url):
        raise RlxError(f"{key}.url must look like http://HOST:PORT/v1 or https://HOST/v1.")
