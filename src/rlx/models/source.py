"""Finding a model, and fetching it before any job needs it. Imports neither torch nor transformers."""

import re
from dataclasses import dataclass
from pathlib import Path

from rlx.errors import RlxError
from rlx.models.checkpoint import read_checkpoint, read_config
from rlx.models.config import ModelConfig
from rlx.models.files import COMPANIONS, CONFIG, INDEX, WEIGHTS, read_json, weight_files
from rlx.models.support import obstacle
from rlx.models.tokenizer import require_tokenizer_files

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class PinnedModel:
    folder: str
    # The hub commit; None for a local folder.
    revision: str | None
    model_type: str


def pin_model(cfg: ModelConfig, any_family: bool = False) -> PinnedModel | None:
    """Fetch and check everything that jobs will read. None means that the weights are to be generated."""
    if cfg.path is None:
        return None
    folder, revision = locate(cfg.path, cfg.revision)
    checkpoint = read_checkpoint(folder)
    if cfg.from_autoregressive:
        if checkpoint.family.is_diffusion and not checkpoint.is_converted:
            raise RlxError(f"{cfg.path} is a diffusion model already. Choose the model= of its family.")
        if feature := obstacle(checkpoint.backbone_config):
            raise RlxError(f"{cfg.path} has {feature}, so it cannot become a diffusion model. Use another.")
    elif checkpoint.family != cfg.family and not any_family:
        raise RlxError(
            f"{cfg.path} is of the {checkpoint.family} family, but model={cfg.name} is set up for the "
            f"{cfg.family} family. Choose a model= of its own family, such as {checkpoint.family.example}."
        )
    require_tokenizer_files(checkpoint.base)
    needs_template = cfg.prompt.format == "chat_template" or cfg.prompt.enable_thinking
    if needs_template and not _has_chat_template(checkpoint.base):
        raise RlxError(
            f"{cfg.path} has no chat template. "
            "Set model.prompt.format to raw or chatml, without enable_thinking."
        )
    return PinnedModel(str(folder), revision, checkpoint.model_type)


def locate(path: str | Path, revision: str | None = None, *, weights: bool = True) -> tuple[Path, str | None]:
    """The folder for a local path or a hub id, and the hub commit that it holds.

    Without `weights`, only the config and the tokenizer are fetched.
    """
    local = Path(path).expanduser()
    if local.is_dir():
        return local.resolve(), None
    if local.exists():
        raise RlxError(f"The model path {path} is a file. Give the folder that holds {CONFIG}.")
    if isinstance(path, Path) or not _HUB_ID.fullmatch(path) or local.parent.is_dir():
        raise RlxError(
            f"The model folder {local.absolute()} does not exist. Give a folder, or a hub id like owner/name."
        )
    # The config comes first, so that an unsupported model is refused before its weights are fetched.
    folder = _download(path, revision, [CONFIG, INDEX, *COMPANIONS])
    read_config(folder)
    commit = folder.name
    if weights:
        _download(path, commit, weight_files(folder) if (folder / INDEX).exists() else [WEIGHTS])
    return folder, commit


def _download(hub_id: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HFValidationError

    try:
        return Path(snapshot_download(hub_id, revision=revision, allow_patterns=patterns)).absolute()
    except (OSError, HFValidationError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise RlxError(
            f"{hub_id} is not a folder, and cannot be fetched from the Hugging Face hub: {cause}\n"
            "Check the name, the revision, the network and HF_TOKEN, or give a local folder."
        ) from error


def _has_chat_template(folder: Path) -> bool:
    settings = folder / "tokenizer_config.json"
    in_settings = settings.exists() and bool(read_json(settings).get("chat_template"))
    return in_settings or (folder / "chat_template.jinja").exists()
