"""The Hydra application behind `python launch.py` and `rlx launch`."""

import argparse
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import HydraException
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlx.cli.hydra_guard import check_launcher, held_back
from rlx.cli.process import reporting_errors, start_logging
from rlx.config.compose import conf_dir, explain_hydra, register
from rlx.config.secrets import hide_override
from rlx.config.typed import as_typed
from rlx.errors import RlxError
from rlx.imports import start_quickly

_sweep_folders: set[Path] = set()


def main() -> None:
    start_quickly()
    with reporting_errors():
        _adopt_config_dir()
        register()
        sys.argv[1:] = map(as_typed, sys.argv[1:])
        OmegaConf.register_new_resolver("rlx.sweep_dir", _sweep_dir, replace=True)
        # Hydra then lets errors through, to be reported as all of rlx's are.
        os.environ["HYDRA_FULL_ERROR"] = "1"
        try:
            hydra.main(config_path=str(conf_dir()), config_name="config", version_base="1.3")(launch_one)()
        except (HydraException, OmegaConfBaseException) as error:
            raise RlxError(explain_hydra(error)) from error
        finally:
            _save_sweep_settings()
            for folder in _sweep_folders:
                with suppress(OSError):
                    folder.rmdir()


def _adopt_config_dir() -> None:
    """Hydra's --config-dir finds choices. As the user's folder, it gives the site file too."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd", nargs="?")
    if folder := parser.parse_known_args()[0].config_dir:
        os.environ["RLX_CONFIG_DIR"] = str(Path(folder).expanduser().absolute())


def launch_one(tree: DictConfig) -> object:
    """Hydra's task: a run without -m, or one run inside a job of another Hydra launcher."""
    from rlx.cli.sweep import launch_sweep

    start_logging()
    if HydraConfig.get().mode == RunMode.RUN:
        # Exits here, since Hydra would print the whole command line, with any secret in it.
        with reporting_errors():
            return _unless_failed(*launch_sweep([tree], [""]))
    return _unless_failed(*launch_sweep([tree], [""]))


def _unless_failed(result: object) -> object:
    if isinstance(result, RlxError):
        raise result
    return result


def launch_many(
    context: HydraContext, sweep: DictConfig, batch: Sequence[Sequence[str]], first: int
) -> list[JobReturn]:
    """The launcher plugin's work: a batch of -m's runs."""
    from rlx.cli.sweep import launch_sweep

    start_logging()
    plain_sweep = str(sweep.hydra.sweeper._target_).endswith("BasicSweeper")
    _save_sweep_settings()
    if not plain_sweep:
        # For the sweeper's results.
        Path(sweep.hydra.sweep.dir).mkdir(parents=True, exist_ok=True)
    if not batch:
        raise RlxError("The sweep has no runs. Check its ranges.")
    trees = (_compose(context, sweep, overrides, number) for number, overrides in enumerate(batch, first))
    # Another sweeper's batch may be a single run.
    shared = set(batch[0]).intersection(*batch[1:]) if plain_sweep else set(sweep.hydra.overrides.task)
    # Hydra escapes the colon of FILE.py:NAME.
    labels = [
        " ".join(hide_override(item).replace("\\:", ":") for item in overrides if item not in shared)
        for overrides in batch
    ]
    results = launch_sweep(trees, labels, needs_scores=not plain_sweep)

    failures = [result for result in results if isinstance(result, RlxError)]
    if failures and plain_sweep:
        raise RlxError("\n".join(map(str, failures)))
    return [
        JobReturn(
            overrides=[hide_override(item) for item in overrides],
            status=JobStatus.FAILED if isinstance(result, RlxError) else JobStatus.COMPLETED,
            _return_value=result,
        )
        for overrides, result in zip(batch, results, strict=True)
    ]


def _compose(context: HydraContext, sweep: DictConfig, overrides: Sequence[str], number: int) -> DictConfig:
    tree = context.config_loader.load_sweep_config(sweep, list(overrides))
    check_launcher(tree)
    # For settings such as name=run-${hydra:job.num}, which are resolved before the next is composed.
    tree.hydra.job.num = number
    HydraConfig.instance().set_config(tree)
    return tree


def _sweep_dir(runs_dir: str, stamp: str) -> str:
    """Beside the runs, because Hydra's own Slurm launcher needs a shared folder."""
    folder = Path(os.path.expanduser(runs_dir)).absolute() / f".sweep-{stamp}"  # noqa: PTH111, as Path's may raise
    _sweep_folders.add(folder)
    return str(folder)


def _save_sweep_settings() -> None:
    """Without secrets, and only in a folder that the user chose: each run has its own record."""
    while held_back:
        file, settings = held_back.popitem()
        file.unlink(missing_ok=True)
        if file.parent not in _sweep_folders:
            OmegaConf.save(settings, file)
