"""Settings of a model."""

import math
from dataclasses import dataclass, field

from rlx.errors import require, require_choice
from rlx.models.families import architectures, converted_family
from rlx.models.family import Family

DTYPES = ("auto", "float32", "bfloat16")
PROMPT_FORMATS = ("auto", "chat_template", "chatml", "llada", "raw")
QUESTION = "{question}"


@dataclass(kw_only=True)
class TinyConfig:
    """Sizes of generated weights."""

    hidden_size: int = 32
    layers: int = 2
    mlp_size: int = 64
    heads: int = 2
    # Key and value heads, each shared by heads / kv_heads query heads.
    kv_heads: int = 1

    def check(self, key: str) -> None:
        for name, value in vars(self).items():
            require(value >= 1, f"{key}.{name}", value, "at least 1")
        require(self.heads % self.kv_heads == 0, f"{key}.kv_heads", self.kv_heads, "a divisor of heads")
        # Rotary embeddings turn a head's dimensions in pairs.
        even = self.hidden_size % (2 * self.heads) == 0
        require(even, f"{key}.hidden_size", self.hidden_size, f"a multiple of 2 x heads ({2 * self.heads})")


@dataclass(kw_only=True)
class LoraConfig:
    # Train adapters of this rank instead of the weights. None trains the weights.
    rank: int | None = None
    # The adapters' output is multiplied by alpha / rank. None is twice the rank.
    alpha: float | None = None
    # The layers that get adapters, such as [q_proj, v_proj]. None is every linear layer but the output head.
    targets: list[str] | None = None

    def check(self, key: str) -> None:
        require(self.rank is None or self.rank >= 1, f"{key}.rank", self.rank, "at least 1, or null")
        positive = self.alpha is None or 0 < self.alpha < math.inf
        require(positive, f"{key}.alpha", self.alpha, "a finite number above 0, or null")
        require(self.targets != [], f"{key}.targets", self.targets, "at least one layer's name, or null")
        for name in ("alpha", "targets"):
            value = getattr(self, name)
            require(self.rank or value is None, f"{key}.{name}", value, f"null while {key}.rank is")


@dataclass(kw_only=True)
class Instructions:
    """What the last user turn becomes, for each kind of task. `{entry_point}` names the function."""

    math: str = "{question}\nWork through it step by step, then give the final answer in \\boxed{}."
    function: str = "{question}\nWrite the solution in Python, inside one ```python code block."
    stdio: str = (
        "{question}\nWrite a Python program that reads with input() and answers with print(), "
        "inside one ```python code block."
    )
    text: str = "{question}"

    def check(self, key: str) -> None:
        for kind, template in vars(self).items():
            require(QUESTION in template, f"{key}.{kind}", template, f"a text that contains {QUESTION}")


@dataclass(kw_only=True)
class PromptConfig:
    # chat_template: the tokenizer's own. chatml, llada: built by rlx. raw: the turns' text alone.
    # auto: chat_template if the tokenizer has one, and otherwise raw.
    format: str = "chat_template"
    # Opens every conversation that has no system turn of its own.
    system: str | None = None
    instructions: Instructions = field(default_factory=Instructions)
    # Passed to the chat template.
    enable_thinking: bool = False
    # Opens the assistant's turn with <think>, in the chatml format.
    start_with_think: bool = False

    def format_for(self, has_chat_template: bool) -> str:
        if self.format != "auto":
            return self.format
        return "chat_template" if has_chat_template else "raw"

    def check(self, key: str) -> None:
        require_choice(f"{key}.format", self.format, PROMPT_FORMATS)
        for name, needs in (
            ("enable_thinking", ("chat_template", "auto")),
            ("start_with_think", ("chatml",)),
        ):
            fits = self.format in needs or not getattr(self, name)
            require(fits, f"{key}.{name}", True, f"false unless {key}.format is {needs[0]}")
        self.instructions.check(f"{key}.instructions")


@dataclass(kw_only=True)
class ModelConfig:
    # A label for run names and reports.
    name: str = "model"
    # A hub id or a folder. None generates tiny random weights.
    path: str | None = None
    # A hub branch, tag or commit.
    revision: str | None = None
    # A model_type. It decides the family, and the architecture of generated weights.
    architecture: str = "sdar"
    tiny: TinyConfig = field(default_factory=TinyConfig)
    # auto is bfloat16 on a GPU and float32 on a CPU.
    dtype: str = "auto"
    prompt: PromptConfig = field(default_factory=PromptConfig)
    # The longest prompt that is used.
    max_prompt_tokens: int = 784
    # Texts that become one special token each. New ones get embeddings near the mean.
    special_tokens: list[str] = field(default_factory=list)
    # Turn an autoregressive model into a block-diffusion one, for trainer=sft to train.
    from_autoregressive: bool = False
    # The weights at `path` have had those two changes already. `rlx fork` and `rlx eval` set this.
    adapted: bool = False

    @property
    def family(self) -> Family:
        require_choice("model.architecture", self.architecture, architectures())
        return converted_family() if self.from_autoregressive else architectures()[self.architecture].family

    @property
    def adapts(self) -> bool:
        """Whether the model must go through `adapt_model` before it is used."""
        return (bool(self.special_tokens) or self.from_autoregressive) and not self.adapted

    def check(self, key: str = "model") -> None:
        require(self.path != "", f"{key}.path", self.path, "a hub id, a folder or null")
        require_choice(f"{key}.architecture", self.architecture, architectures())
        require_choice(f"{key}.dtype", self.dtype, DTYPES)
        require(self.max_prompt_tokens >= 1, f"{key}.max_prompt_tokens", self.max_prompt_tokens, "at least 1")
        spelt = all(isinstance(token, str) and token.strip() for token in self.special_tokens)
        require(spelt, f"{key}.special_tokens", self.special_tokens, "a list of texts that are not blank")
        fits = not (self.from_autoregressive and architectures()[self.architecture].family.is_diffusion)
        require(fits, f"{key}.from_autoregressive", True, "false for a diffusion model")
        self.tiny.check(f"{key}.tiny")
        self.prompt.check(f"{key}.prompt")
