"""Models that a run takes from another run, which may afterwards be extended, pruned, moved or deleted."""

import logging
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from rlx.checksums import remember
from rlx.errors import RlxError
from rlx.models.adapter import BASE, base_of, is_adapter
from rlx.runs.directory import Run
from rlx.runs.fingerprint import fingerprint
from rlx.runs.manifest import MANIFEST, damage, is_published, read_manifest, read_object
from rlx.runs.origin import inherited_state, origin_of
from rlx.runs.publish import publishing, write_json
from rlx.runs.timing import TIME

log = logging.getLogger(__name__)

_WEIGHTS = ".safetensors"


def keep_models(run: Run) -> None:
    """Give the run its own links to each starting model that lies in another run."""
    _keep_state(run)
    for key, digest in run.pins.digests.items():
        if key not in run.pins.models or is_published(run.kept_model(key)):
            continue
        source = run.model_folder(key)
        if not (source.is_dir() and any(Run(parent).exists() for parent in source.parents)):
            continue
        if (output := _output_around(source)) and (problem := damage(output, _WEIGHTS)):
            raise RlxError(
                f"{problem}. Restore it. If you changed it yourself, copy the model out of its run."
            )
        with publishing(run.kept_model(key)) as draft:
            link_files(source, draft, filter(Path.is_file, source.iterdir()))
            if fingerprint(draft) != digest:
                raise RlxError(f"The model in {source} has changed since the run was launched. Restore it.")
            if is_adapter(source):
                write_json(draft / BASE, read_object(draft / BASE) | {"absolute": str(base_of(source))})


def _keep_state(run: Run) -> None:
    origin = origin_of(run)
    if not (origin and origin.state) or any(
        map(is_published, [inherited_state(run), *map(run.state, run.epochs())])
    ):
        return
    source = Run(Path(origin.path)).state(origin.epoch)
    if problem := damage(source):
        raise RlxError(f"{problem}, and this fork was to go on from it. Delete {run.path} and fork again.")
    with publishing(inherited_state(run)) as draft:
        link_files(source, draft, [source / name for name in read_manifest(source).sizes])


def link_files(source: Path, target: Path, files: Iterable[Path]) -> None:
    """Weights are large and never edited, so they are shared. The rest is copied, and may be edited."""
    output = _output_around(source)
    manifest = read_manifest(output) if output else None
    for file in files:
        if file.name in (MANIFEST, TIME):
            continue
        (copy := target / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        if file.suffix != _WEIGHTS:
            shutil.copyfile(file, copy)
            continue
        try:
            os.link(file.resolve(), copy)
        except OSError as error:
            log.info("Copying %s, which cannot be linked: %s.", file, error.strerror)
            shutil.copyfile(file, copy)
        if output and manifest and (known := manifest.checksum(str(file.relative_to(output)))):
            remember(copy, known)


def _output_around(model: Path) -> Path | None:
    """The published folder of a run that holds `model`. A manifest that was copied elsewhere says nothing."""
    for folder in (model, *model.parents):
        if is_published(folder) and not Run(folder).exists():
            return folder if any(Run(parent).exists() for parent in folder.parents) else None
    return None
