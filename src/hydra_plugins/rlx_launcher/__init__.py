"""Hydra's way into rlx. Every Hydra application imports this, so it imports rlx only when it is used."""

from collections.abc import Sequence
from dataclasses import dataclass

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn
from hydra_plugins.hydra_submitit_launcher import submitit_launcher


class RlxLauncher(submitit_launcher.SlurmLauncher):
    """Submits a graph of jobs for each run, where its base class submits one job."""

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        from rlx.cli.launch import launch_many

        return launch_many(self.hydra_context, self.config, job_overrides, initial_job_idx)


@dataclass
class RlxLauncherConf:
    """Slurm settings are the run's own, under `launcher`, so that they apply with and without -m."""

    _target_: str = f"{__name__}.RlxLauncher"


ConfigStore.instance().store(group="hydra/launcher", name="rlx", node=RlxLauncherConf, provider="rlx")
