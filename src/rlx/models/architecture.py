"""How a kind of checkpoint maps onto a stock transformers backbone."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from rlx.errors import RlxError
from rlx.models.family import Family
from rlx.sampling.decoding import Decoding


class Part(NamedTuple):
    """Some `rows` of a stored tensor, which are `parameter[place]` in the backbone."""

    parameter: str
    place: tuple[int | slice, ...] = ()
    rows: slice = slice(None)


@dataclass(frozen=True)
class Architecture:
    """As it stands, a model with its backbone's own config keys and tensor names. A subclass translates."""

    # As config.json gives them, under `model_type` and `architectures`.
    model_type: str
    class_name: str
    family: Family
    # The model_type of the stock transformers model that computes the same function.
    backbone: str
    # For published configs that leave it out.
    default_mask_id: int | None = None

    # Those of a generated tokenizer. The first ends a text, the third a turn, and the fourth is the mask.
    special_tokens: ClassVar[Sequence[str]] = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|MASK|>")
    # Whether a saved config gains transformers' key for the dtype.
    states_dtype: ClassVar[bool] = True
    # For block diffusion, where a config gives none.
    default_block_size: ClassVar[int] = Decoding.block_size
    # Experts in each layer of a generated model.
    generated_experts: ClassVar[int] = 0

    def completed(self, config: dict[str, Any], folder: Path) -> dict[str, Any]:
        """The config, with what only the model's other files say. A saved model's config has this too."""
        return config

    def variant(self, config: Mapping[str, Any]) -> "Architecture":
        """Where several architectures share a model_type, that of a completed config."""
        return self

    def check_config(self, config: dict[str, Any], file: Path) -> None:
        """Refuse a config whose model the backbone does not compute."""

    def backbone_config(
        self, config: dict[str, Any], shapes: Mapping[str, Sequence[int]], folder: Path
    ) -> dict[str, Any]:
        """The config in the backbone's terms. `shapes` are those of the checkpoint's tensors."""
        return config

    def parameter_name(self, tensor: str) -> str:
        """What the backbone calls one of the checkpoint's tensors."""
        return tensor

    def parts(self, tensor: str, config: Mapping[str, Any]) -> list[Part]:
        """Where a stored tensor's rows go, in their order. `config` is the backbone's."""
        return [Part(self.parameter_name(tensor))]

    def layer_name(self, layer: str) -> str:
        """What the model's own code calls one of the backbone's linear layers."""
        return layer

    def generated_config(self, config: dict[str, Any]) -> dict[str, Any]:
        """The backbone's config for generated weights, given that of a dense model."""
        return config

    def as_published(
        self, config: dict[str, Any], weights: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """A generated backbone's config and weights, as this architecture's files hold them."""
        return config, weights


def require_settings(
    config: Mapping[str, Any],
    file: Path,
    required: Mapping[str, Any],
    switched_off: Collection[str],
    given: Collection[str],
) -> None:
    """Refuse a config unless some keys have one value, some are false or absent, and some are set."""
    wrong = [key for key, value in required.items() if config.get(key) != value]
    if wrong := wrong + [key for key in switched_off if config.get(key)]:
        key = wrong[0]
        raise RlxError(
            f"{file} has {key}={config.get(key)!r}, which rlx cannot run. "
            f"Use a model with {key}={required.get(key, False)!r}."
        )
    if missing := [key for key in given if config.get(key) is None]:
        raise RlxError(f"{file} does not give {missing[0]}. Set it, or fetch the model again.")
