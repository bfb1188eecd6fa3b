"""A model's folder, read and checked without torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlx.errors import RlxError
from rlx.models.adapter import ADAPTER_CONFIG, SHIPPED, Adapter, base_of, is_adapter, read_adapter
from rlx.models.architecture import Architecture, Part
from rlx.models.families import architecture_of, architectures, converted_family
from rlx.models.family import Family
from rlx.models.files import CONFIG, read_json, tensor_shapes, weight_files
from rlx.models.support import longest_sequence, obstacle, text_part, with_defaults
from rlx.models.views import View
from rlx.sampling.decoding import Decoding
from rlx.sampling.sequence import SequenceState, SpecialIds

if TYPE_CHECKING:
    from rlx.models.layout import Layout

HEAD, VALUE_HEAD = "lm_head.weight", "value_head.weight"
# The key in config.json that marks an autoregressive model turned into a block-diffusion one.
CONVERTED = "shifted_block_diffusion"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    # Where the config and the shards lie: `folder`, unless that holds only adapters.
    base: Path
    adapter: Adapter | None
    config: dict[str, Any]
    # The same model, in the terms of its stock backbone.
    backbone_config: dict[str, Any]
    # The tensor names in each weights file.
    shards: dict[str, list[str]]
    own_stop_ids: list[int]
    # What generation_config.json stops at, which includes the end of a turn.
    turn_stop_ids: list[int]
    # None for autoregressive models.
    mask_id: int | None
    has_scalar_head: bool
    # Whether `base` has had adapters added to it, which plain rounding would take away again.
    is_merged: bool

    @property
    def model_type(self) -> str:
        return self.config["model_type"]

    @property
    def architecture(self) -> Architecture:
        return architecture_of(self.model_type).variant(self.config)

    @property
    def family(self) -> Family:
        return converted_family() if self.is_converted else self.architecture.family

    @property
    def special_ids(self) -> SpecialIds:
        # Every diffusion model pads with its end-of-text token.
        return SpecialIds(self.mask_id, frozenset(self.own_stop_ids))

    @property
    def is_plain(self) -> bool:
        """Whether the model must attend for itself, which is slower."""
        return obstacle(self.backbone_config) is not None

    @property
    def is_builtin(self) -> bool:
        """Whether rlx reads and writes the weights itself. If not, transformers does."""
        return self.model_type in architectures() and not self.is_plain

    @property
    def is_converted(self) -> bool:
        return bool(self.config.get(CONVERTED))

    @property
    def own_block_size(self) -> int:
        """The blocks that its attention was trained with, or 1 if it has none."""
        has_blocks = self.family.is_diffusion and not self.family.has_canvas
        return (self.config.get("block_size") or self.architecture.default_block_size) if has_blocks else 1

    @property
    def vocabulary(self) -> int:
        return text_part(self.backbone_config).get("vocab_size", 0)

    def parameter_name(self, tensor: str) -> str:
        """What the network calls one of the checkpoint's tensors."""
        return self.architecture.parameter_name(tensor)

    def parts(self, tensor: str) -> list[Part]:
        """As `Architecture.parts`."""
        return self.architecture.parts(tensor, self.backbone_config)

    def layer_name(self, layer: str) -> str:
        """What the model's own code calls a layer of its stock backbone."""
        return self.architecture.layer_name(layer)

    def start(self, prompt: Sequence[int], decoding: Decoding, seed: int) -> SequenceState:
        """A sequence for the sampler to decode."""
        return self.family.sequence_type(prompt, decoding, seed, self.special_ids)

    def layouts(
        self, prompt: Sequence[int], tokens: Sequence[int], views: Sequence[View], decoding: Decoding
    ) -> list["Layout"]:
        """As `Family.layouts`."""
        return self.family.layouts(prompt, tokens, views, decoding, self.special_ids) if views else []

    def require_room(self, prompt_tokens: int, new_tokens: int) -> None:
        longest = longest_sequence(self.backbone_config)
        if longest is not None and prompt_tokens + new_tokens > longest:
            raise RlxError(
                f"rlx runs the model in {self.base} on at most {longest} tokens, which leaves no room for "
                f"{new_tokens} after a prompt of {prompt_tokens}. "
                "Lower decoding.max_new_tokens or model.max_prompt_tokens."
            )

    def stop_ids(self, decoding: Decoding) -> list[int]:
        if decoding.stop_ids is not None:
            return list(decoding.stop_ids)
        return list(dict.fromkeys(self.own_stop_ids + self.turn_stop_ids * decoding.stop_at_end_of_turn))


def read_checkpoint(folder: Path | str) -> Checkpoint:
    folder = Path(folder).absolute()
    base = base_of(folder)
    adapter, adapter_tensors = read_adapter(folder) if is_adapter(folder) else (None, [])
    config = read_config(base)
    shapes = {name: tensor_shapes(base / name) for name in weight_files(base)}
    shards = {name: sorted(tensors) for name, tensors in shapes.items()}
    architecture = architecture_of(config["model_type"])
    every_shape = {name: shape for tensors in shapes.values() for name, shape in tensors.items()}
    backbone = architecture.backbone_config(_completed(config, base), every_shape, base)
    stop_ids = _as_list(backbone.get("eos_token_id", config.get("eos_token_id")))
    born_autoregressive = not architecture.family.is_diffusion
    generation = base / "generation_config.json"
    turn_stop_ids = _as_list(read_json(generation).get("eos_token_id")) if generation.exists() else []
    # SDAR's own sampler does not stop at the end of a turn.
    if born_autoregressive:
        stop_ids += turn_stop_ids
    masks = config.get(CONVERTED) or not born_autoregressive
    return Checkpoint(
        folder=folder,
        base=base,
        adapter=adapter,
        config=config,
        backbone_config=backbone,
        shards=shards,
        own_stop_ids=list(dict.fromkeys(stop_ids)),
        turn_stop_ids=turn_stop_ids,
        mask_id=_mask_id(config, text_part(backbone).get("vocab_size", 0), base) if masks else None,
        has_scalar_head=any(VALUE_HEAD in names for names in (*shards.values(), adapter_tensors)),
        is_merged=(base / SHIPPED / ADAPTER_CONFIG).exists(),
    )


def read_config(folder: Path) -> dict[str, Any]:
    """config.json, if it describes a model that rlx computes exactly."""
    folder = base_of(folder)
    if not (folder / CONFIG).is_file():
        if (folder / ADAPTER_CONFIG).is_file():
            raise RlxError(f"{folder} holds adapters that rlx did not write. Merge them with peft first.")
        raise RlxError(f"{folder} has no {CONFIG}. Give the folder of a model in the Hugging Face layout.")
    config = read_json(folder / CONFIG)
    completed = _completed(config, folder)
    architecture = architecture_of(config["model_type"])
    architecture.check_config(config, folder / CONFIG)
    config = architecture.completed(config, folder)
    # Diffusion needs attention that rlx supplies.
    diffuses = config.get(CONVERTED) or architecture.family.is_diffusion
    if (
        feature := "quantised weights"
        if config.get("quantization_config")
        else diffuses and obstacle(completed)
    ):
        raise RlxError(f"The model in {folder} has {feature}, which rlx cannot run. Use one without.")
    return config


def _completed(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    return config if config.get("model_type") in architectures() else with_defaults(config, folder)


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else list(ids or [])


def _mask_id(config: dict[str, Any], vocabulary: int, folder: Path) -> int:
    mask_id = config.get("mask_token_id")
    if mask_id is None:
        mask_id = architecture_of(config["model_type"]).default_mask_id
    if mask_id is None or not 0 <= mask_id < vocabulary:
        raise RlxError(f"Set mask_token_id in {folder / CONFIG} to a token of the model's vocabulary.")
    return mask_id
