"""A file for each family and architecture. Any that lists `ARCHITECTURES` is found by being here."""

import importlib
import pkgutil
from functools import cache

from rlx.models.architecture import Architecture
from rlx.models.family import Family

# The files are imported on first use, since they need numpy and reading settings does not.


@cache
def architectures() -> dict[str, Architecture]:
    """Those whose weights rlx reads and generates itself, by model_type."""
    files = [importlib.import_module(f"{__name__}.{file.name}") for file in pkgutil.iter_modules(__path__)]
    return {each.model_type: each for file in files for each in getattr(file, "ARCHITECTURES", ())}


def architecture_of(model_type: str) -> Architecture:
    """A type that is not listed is a causal model, which transformers reads."""
    from rlx.models.families.autoregressive import Autoregressive

    return architectures().get(model_type) or Architecture(model_type, "", Autoregressive(), model_type)


def converted_family() -> Family:
    """That of an autoregressive model after `model.from_autoregressive`."""
    from rlx.models.families.shifted_block_diffusion import ShiftedBlockDiffusion

    return ShiftedBlockDiffusion()
