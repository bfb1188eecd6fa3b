"""Reading a listed architecture's weights straight into its backbone, a parameter at a time."""

import copy
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel

from rlx.errors import RlxError
from rlx.models.architecture import Part
from rlx.models.attention import DELEGATED
from rlx.models.checkpoint import HEAD, VALUE_HEAD, Checkpoint
from rlx.models.deferred import defer
from rlx.models.families import architecture_of
from rlx.models.files import is_weight, tensor_shapes
from rlx.models.fused import fuse
from rlx.models.network import Head, Network, ScalarNetwork
from rlx.models.rounding import round_stochastically

EMBEDDING = "model.embed_tokens.weight"


class _Source(NamedTuple):
    file: str
    tensor: str
    part: Part
    # That of the part.
    shape: list[int]


def empty_network(config: dict[str, Any], scalar_head: bool = False) -> Any:
    """The network that a checkpoint's `backbone_config` describes, with shapes but no storage."""
    # A padding id would silently zero the gradient of that token's embedding, and nothing here is padded.
    dropped = ("model_type", "architectures", "auto_map", "dtype", "torch_dtype", "pad_token_id")
    fields = {key: copy.deepcopy(value) for key, value in config.items() if key not in dropped}
    stock = AutoConfig.for_model(architecture_of(config["model_type"]).backbone, **fields)
    with torch.device("meta"):
        model = AutoModel.from_config(stock, attn_implementation=DELEGATED)
        # Or ZeRO-3 would hold a router's weight in float32, while the sampler has it in bfloat16.
        model._keep_in_fp32_modules_strict = None
        if scalar_head:
            return ScalarNetwork(model, stock.hidden_size)
        embedding = model.embed_tokens.weight
        tied = stock.tie_word_embeddings
        return Network(model, Head(embedding if tied else nn.Parameter(torch.empty_like(embedding))))


def stored_buffers(network: nn.Module) -> dict[str, Tensor]:
    """What a checkpoint holds that no gradient reaches: the routers' biases, which are always float32."""
    stored = network.state_dict(keep_vars=True)
    return {name: buffer for name, buffer in network.named_buffers() if name in stored}


def load_builtin(
    checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device, scalar_head: bool = False
) -> Any:
    """The network, checked against the files. Its parameters are deferred."""
    network = empty_network(checkpoint.backbone_config, scalar_head)
    tied = not scalar_head and network.model.config.tie_word_embeddings
    buffers, sources = stored_buffers(network), _sources(checkpoint)
    shapes = {name: tensor.shape for name, tensor in (dict(network.named_parameters()) | buffers).items()}

    def read(name: str, dtype: torch.dtype = dtype) -> Tensor:
        return _read(checkpoint, sources[name], torch.zeros(shapes[name], dtype=dtype, device=device))

    if scalar_head:
        sources.pop(HEAD, None)
    elif (
        tied
        and HEAD in sources
        and all(_fills(sources[name], shapes[EMBEDDING]) for name in (HEAD, EMBEDDING))
    ):
        # Some tied checkpoints store the head as well. One that differs stays, and is refused below.
        embedding = read(EMBEDDING)
        if torch.equal(embedding, _read(checkpoint, sources[HEAD], torch.empty_like(embedding))):
            del sources[HEAD]
    # A new scalar head has no source, and starts at zero.
    needed = shapes.keys() - {VALUE_HEAD} | sources.keys()
    require_fit(checkpoint, [name for name in needed if not _fills(sources[name], shapes.get(name))])

    for name, shape in shapes.items():
        owner, _, attribute = name.rpartition(".")
        tensor = (
            read(name, torch.float32) if name in buffers else defer(shape, dtype, device, partial(read, name))
        )
        setattr(network.get_submodule(owner), attribute, tensor)
    if tied:
        network.lm_head.weight = network.model.embed_tokens.weight
    # Rotary frequencies are computed, not stored, and stay in float32.
    network.model.rotary_emb = type(network.model.rotary_emb)(network.model.config).to(device)
    if device.type == "cuda":
        fuse(network)
    return network


def cast(checkpoint: Checkpoint, weight: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A copy, since the file is only mapped and may be pruned while the model lives."""
    if checkpoint.is_merged:
        return round_stochastically(weight.to(device), dtype)
    return weight.to(device, dtype, copy=True)


def require_fit(checkpoint: Checkpoint, wrong: Collection[str]) -> None:
    if wrong:
        raise RlxError(
            f"The weights in {checkpoint.base} do not fit its config.json: {len(wrong)} tensors are "
            f"missing, unexpected or of another shape, such as {min(wrong)}. "
            "Fetch the model again, or correct the config."
        )


def _sources(checkpoint: Checkpoint) -> defaultdict[str, list[_Source]]:
    """Where each parameter lies, file by file. A layer's experts may lie in several."""
    sources = defaultdict(list)
    for file in checkpoint.shards:
        for tensor, shape in tensor_shapes(checkpoint.base / file).items():
            for part in checkpoint.parts(tensor) if is_weight(tensor) else ():
                rows = [len(range(count)[part.rows]) for count in shape[:1]]
                sources[part.parameter].append(_Source(file, tensor, part, rows + shape[1:]))
    return sources


def _fills(sources: Sequence[_Source], shape: torch.Size | None) -> bool:
    """Whether they make up a parameter of this shape, each number once."""
    if shape is None or len({source.tensor for source in sources}) < len(sources):
        return False
    whole = torch.empty(shape, device="meta")
    try:
        fit = all(list(whole[source.part.place].shape) == source.shape for source in sources)
    except IndexError:
        return False
    return fit and sum(math.prod(source.shape) for source in sources) == whole.numel()


def _read(checkpoint: Checkpoint, sources: Sequence[_Source], into: Tensor) -> Tensor:
    for file, within in groupby(sources, key=lambda source: source.file):
        with safe_open(checkpoint.base / file, "pt") as shard:
            for source in within:
                stored = shard.get_tensor(source.tensor)[source.part.rows]
                into[source.part.place] = (
                    cast(checkpoint, stored, into.dtype, into.device) if checkpoint.is_merged else stored
                )
    return into
