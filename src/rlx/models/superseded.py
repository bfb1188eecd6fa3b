"""Where a model goes when a newer one takes its folder, for whatever was made from it."""

from pathlib import Path

FINAL, OLD_FINAL = "final", "final.old"


def superseded(folder: Path) -> list[Path]:
    """The earlier model of a run's final/ or final/AGENT/, if one was kept."""
    finals = [each for each in (folder, folder.parent) if each.name == FINAL]
    return [old for each in finals if (old := each.with_name(OLD_FINAL) / folder.relative_to(each)).is_dir()]
