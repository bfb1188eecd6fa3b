"""Settings of the engine that samples, and of the judge."""

from dataclasses import dataclass, field

from rlx.models.config import ModelConfig


@dataclass(kw_only=True)
class EngineConfig:
    # rlx or vllm. auto takes vLLM for an autoregressive model, where it is installed and there is a GPU.
    name: str = "auto"
    # GPUs of one node that share each vLLM model.
    tensor_parallel: int = 1

    def check(self, key: str) -> None:
        pass


def _judge_model() -> ModelConfig:
    return ModelConfig(name="judge", architecture="qwen2", max_prompt_tokens=5000)


@dataclass(kw_only=True)
class JudgeConfig:
    """The model that scores reasoning, or gives expert feedback."""

    # An autoregressive model that rlx runs.
    model: ModelConfig = field(default_factory=_judge_model)
    # Or the base URL of an OpenAI-compatible endpoint.
    url: str | None = None

    def check(self, key: str = "judge") -> None:
        pass
