"""Finds a model's prompt format and decoding: in its run, in what was exported with it, or in its preset."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast, get_args

from rlx.config.compose import conf_dir
from rlx.config.convert import build, from_values, read_yaml
from rlx.config.schema import Config
from rlx.config.team import Agent
from rlx.data.task import Kind
from rlx.errors import RlxError, require_choice
from rlx.models.chat import Usage
from rlx.models.checkpoint import Checkpoint
from rlx.runs.directory import Run
from rlx.runs.manifest import read_object

if TYPE_CHECKING:
    import torch

    from rlx.models.policy import Policy

# In an exported model.
USAGE = "rlx.json"


def load_policy(
    path: str | Path, dtype: str = "float32", device: "torch.device | str | None" = None
) -> "Policy":
    """Load a folder or a hub id. Its config.json decides the family, and none of its code is run.

    `dtype` is float32, bfloat16 or auto. By default the model goes to the current GPU, if there is one.
    """
    from rlx.models import loading

    policy = loading.load_policy(path, dtype, device)
    policy.find_usage = find_usage
    return policy


def find_usage(checkpoint: Checkpoint) -> Usage:
    folder = checkpoint.folder
    if (folder / USAGE).is_file():
        return _exported(folder / USAGE)
    if not (home := next((each for each in folder.parents if Run(each).exists()), None)):
        return _preset(checkpoint)
    cfg = build((run := Run.open(home)).settings())
    agent = next((each for each in cfg.agents() if each.name == folder.name), cfg.agents()[-1])
    return usage_in(run, cfg, agent)


def usage_in(run: Run, cfg: Config, agent: Agent) -> Usage:
    """As in the run's first evaluation, with the instruction that its tasks got if they all got one."""
    kinds = run.pins.data.get("kinds", [])
    return Usage(
        prompt=agent.model.prompt,
        decoding=next(iter(cfg.eval_decodings(agent).values()), agent.decoding),
        kind=kinds[0] if len(kinds) == 1 and not cfg.dataset.prompt else "text",
        sources=run.pins.plugin_sources,
    )


def exported(usage: Usage) -> dict[str, Any]:
    """What USAGE holds. A model's folder never makes rlx run code, so a user's strategy stays behind."""
    decoding = usage.decoding
    if decoding.has_own_strategy:
        decoding = replace(decoding, strategy="low_confidence_static", strategy_options={})
    return {"kind": usage.kind, "prompt": asdict(usage.prompt), "decoding": asdict(decoding)}


def _exported(file: Path) -> Usage:
    values = read_object(file, ["kind", "prompt", "decoding"])
    try:
        cfg = from_values({"model": {"prompt": values["prompt"]}, "decoding": values["decoding"]})
        cfg.model.prompt.check("prompt")
        require_choice("kind", values["kind"], get_args(Kind))
        if cfg.decoding.has_own_strategy:
            raise RlxError("decoding.strategy must be a built-in one, since a model's code is never run.")
    except RlxError as error:
        raise RlxError(f"In {file}: {error}") from error
    return Usage(prompt=cfg.model.prompt, decoding=cfg.decoding, kind=cast(Kind, values["kind"]))


def _preset(checkpoint: Checkpoint) -> Usage:
    """That of the same hub id, else of the same architecture. Not by Hydra, which the caller may be using."""
    presets = {file.stem: _read_preset(file) for file in sorted((conf_dir() / "model").glob("*.yaml"))}
    alike = [
        name
        for name, cfg in presets.items()
        if checkpoint.family.is_diffusion
        and cfg.model.family == checkpoint.family
        and (checkpoint.is_converted or cfg.model.architecture == checkpoint.model_type)
    ]
    # The hub's cache names a folder after the id, and so do most users.
    parts = {part.rpartition("--")[2] for part in checkpoint.base.parts[-3:]}
    same = [name for name, cfg in presets.items() if cfg.model.family == checkpoint.family]
    same = [name for name in same if (presets[name].model.path or "").rpartition("/")[2] in parts]
    cfg = presets[min(same or alike or ["causal"], key=len)]
    prompt = cfg.model.prompt
    if not same and prompt.format == "chat_template":
        prompt = replace(prompt, format="auto")
    decoding = next(iter(cfg.eval_decodings().values()), cfg.decoding)
    # A converted model's blocks are its run's choice.
    if checkpoint.is_converted and (own := checkpoint.own_block_size) != decoding.block_size:
        decoding = replace(decoding, block_size=own, steps_per_block=own)
    return Usage(prompt=prompt, decoding=decoding)


def _read_preset(file: Path) -> Config:
    def layers(file: Path) -> list[dict[str, Any]]:
        own = read_yaml(file)
        bases = [name for name in own.pop("defaults", []) if isinstance(name, str) and name != "_self_"]
        return [*(layer for name in bases for layer in layers(file.with_name(f"{name}.yaml"))), own]

    return from_values(*layers(file))
