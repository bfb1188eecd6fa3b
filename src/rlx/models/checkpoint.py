"""A model's folder, read and checked without torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlx.errors import RlxError
from rlx.models import llada
from rlx.models.adapter import ADAPTER_CONFIG, Adapter, base_of, is_adapter, read_adapter
from rlx.models.config import ARCHITECTURES, Family, family_of
from rlx.models.files import CONFIG, read_json, tensor_shapes, weight_files
from rlx.models.support import longest_sequence, obstacle, text_part, with_defaults
from rlx.sampling.decoding import Decoding

HEAD, VALUE_HEAD = "lm_head.weight", "value_head.weight"
# The key in config.json that marks an autoregressive model turned into a block-diffusion one.
CONVERTED = "shifted_block_diffusion"

# Published SDAR configs may leave it out.
_SDAR_MASK_ID = 151669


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
    # None for autoregressive models.
    mask_id: int | None
    has_scalar_head: bool

    @property
    def model_type(self) -> str:
        return self.config["model_type"]

    @property
    def family(self) -> Family:
        return "block_diffusion" if self.is_converted else _family_by_type(self.config)

    @property
    def is_plain(self) -> bool:
        """Whether the model must attend for itself, which is slower."""
        return obstacle(self.backbone_config) is not None

    @property
    def is_builtin(self) -> bool:
        """Whether rlx reads and writes the weights itself. If not, transformers does."""
        return self.model_type in ARCHITECTURES and not self.is_plain

    @property
    def is_converted(self) -> bool:
        return bool(self.config.get(CONVERTED))

    @property
    def vocabulary(self) -> int:
        return text_part(self.backbone_config).get("vocab_size", 0)

    def parameter_name(self, tensor: str) -> str:
        """What the network calls one of the checkpoint's tensors."""
        return llada.llama_name(tensor) if self.model_type in llada.MODEL_TYPES else tensor

    def layer_name(self, layer: str) -> str:
        """What the model's own code calls a layer of its stock backbone."""
        return llada.llada_layer(layer) if self.model_type in llada.MODEL_TYPES else layer

    def require_room(self, prompt_tokens: int, new_tokens: int) -> None:
        longest = longest_sequence(self.backbone_config)
        if longest is not None and prompt_tokens + new_tokens > longest:
            raise RlxError(
                f"rlx runs the model in {self.base} on at most {longest} tokens, which leaves no room for "
                f"{new_tokens} after a prompt of {prompt_tokens}. "
                "Lower decoding.max_new_tokens or model.max_prompt_tokens."
            )

    def stop_ids(self, decoding: Decoding) -> list[int]:
        return list(self.own_stop_ids if decoding.stop_ids is None else decoding.stop_ids)


def read_checkpoint(folder: Path | str) -> Checkpoint:
    folder = Path(folder).absolute()
    base = base_of(folder)
    adapter, adapter_tensors = read_adapter(folder) if is_adapter(folder) else (None, [])
    config = read_config(base)
    shapes = {name: tensor_shapes(base / name) for name in weight_files(base)}
    shards = {name: sorted(tensors) for name, tensors in shapes.items()}
    backbone = _completed(config, base)
    if config["model_type"] in llada.MODEL_TYPES:
        # MMaDA's config may not count the image codes that follow its text vocabulary.
        shape = next(
            (tensors[llada.EMBEDDING] for tensors in shapes.values() if llada.EMBEDDING in tensors), None
        )
        if not shape:
            raise RlxError(f"The weights in {folder} have no {llada.EMBEDDING}. Fetch the model again.")
        backbone = llada.llama_config(config, vocabulary=shape[0])
    stop_ids = _as_list(backbone.get("eos_token_id", config.get("eos_token_id")))
    born_autoregressive = _family_by_type(config) == "autoregressive"
    # SDAR's generation config also lists the end of a turn, which its own sampler does not stop at.
    if born_autoregressive and (generation := base / "generation_config.json").exists():
        stop_ids += _as_list(read_json(generation).get("eos_token_id"))
    masks = config.get(CONVERTED) or not born_autoregressive
    return Checkpoint(
        folder=folder,
        base=base,
        adapter=adapter,
        config=config,
        backbone_config=backbone,
        shards=shards,
        own_stop_ids=list(dict.fromkeys(stop_ids)),
        mask_id=_mask_id(config, text_part(backbone).get("vocab_size", 0), base) if masks else None,
        has_scalar_head=any(VALUE_HEAD in names for names in (*shards.values(), adapter_tensors)),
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
    if config["model_type"] in llada.MODEL_TYPES:
        llada.require_llama_form(config, folder / CONFIG)
    # Diffusion needs attention that rlx supplies.
    diffuses = config.get(CONVERTED) or _family_by_type(config) != "autoregressive"
    if (
        feature := "quantised weights"
        if config.get("quantization_config")
        else diffuses and obstacle(completed)
    ):
        raise RlxError(f"The model in {folder} has {feature}, which rlx cannot run. Use one without.")
    return config


def _family_by_type(config: dict[str, Any]) -> Family:
    return family_of(config["model_type"]) if config["model_type"] in ARCHITECTURES else "autoregressive"


def _completed(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    return config if config.get("model_type") in ARCHITECTURES else with_defaults(config, folder)


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else list(ids or [])


def _mask_id(config: dict[str, Any], vocabulary: int, folder: Path) -> int:
    mask_id = config.get("mask_token_id")
    if mask_id is None and config["model_type"] == "sdar":
        mask_id = _SDAR_MASK_ID
    if mask_id is None or not 0 <= mask_id < vocabulary:
        raise RlxError(f"Set mask_token_id in {folder / CONFIG} to a token of the model's vocabulary.")
    return mask_id
