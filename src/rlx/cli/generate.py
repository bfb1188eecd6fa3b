"""`rlx generate`: text in, text out."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rich.console import Console
from rich.live import Live
from rich.text import Text

from rlx.config.convert import build
from rlx.config.derived import compose_over, key_of, within
from rlx.config.schema import Config
from rlx.config.secrets import hide_override
from rlx.errors import RlxError, require_choice
from rlx.models.chat import MASKED, Usage
from rlx.models.checkpoint import read_checkpoint
from rlx.models.source import locate
from rlx.reporting.text import visible
from rlx.runs.directory import Run
from rlx.runs.kept import choose_epoch, weights_of
from rlx.runs.usage import find_usage, load_policy, usage_in


def generate(path: str, text: str, overrides: list[str], epoch: str, agent: str | None) -> None:
    if other := next(
        (item for item in overrides if not within(key_of(item), "decoding", "model.prompt")), None
    ):
        raise RlxError(
            f"{hide_override(other)} is no setting under decoding or model.prompt. Put the text in quotes."
        )
    if not (text := sys.stdin.read().removesuffix("\n") if text == "-" else text).strip():
        raise RlxError("The text is empty. Give a question.")
    folder, usage, dtype = _find(path, epoch, agent)
    usage = _changed(usage, overrides) if overrides else usage
    policy = load_policy(folder, dtype)
    policy.usage = usage
    console = Console(stderr=True)
    with Live(console=console, transient=True, refresh_per_second=20) as live:
        watch = (lambda draft: live.update(_shown(draft, console))) if console.is_terminal else None
        reply = policy.chat(text, watch=watch)
    print(visible(reply) if sys.stdout.isatty() else reply)


def _find(path: str, epoch: str, name: str | None) -> tuple[Path, Usage, str]:
    """The weights, how they are used, and their dtype."""
    if not Run(Path(path).expanduser()).exists():
        if epoch != "last" or name:
            raise RlxError(f"{path} is not a run directory, so it has no --epoch or --agent to choose.")
        folder = locate(path)[0]
        return folder, find_usage(read_checkpoint(folder)), "auto"
    cfg = build((run := Run.open(path)).settings())
    agents = {each.name: each for each in cfg.agents()}
    require_choice("--agent", name := name or list(agents)[-1], agents)
    agent = agents[name]
    folder = weights_of(run, cfg, choose_epoch(run, cfg, epoch), agent)
    return folder, usage_in(run, cfg, agent), agent.model.dtype


def _changed(usage: Usage, overrides: Sequence[str]) -> Usage:
    cfg = Config(decoding=usage.decoding)
    cfg.model.prompt = usage.prompt
    cfg = compose_over(cfg, overrides)
    cfg.model.prompt.check("model.prompt")
    cfg.decoding.check()
    return replace(usage, prompt=cfg.model.prompt, decoding=cfg.decoding)


def _shown(draft: str, console: Console) -> Text:
    """Its last screenful, with the masks faint."""
    text = Text(visible(draft))
    text.highlight_words([MASKED], "dim")
    return Text("\n").join(text.wrap(console, console.width)[-max(1, console.height - 1) :])
