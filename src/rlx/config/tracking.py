"""The settings of the views of a run's metrics."""

import re
from dataclasses import dataclass, field
from importlib.metadata import distributions

from rlx.errors import RlxError, require, require_choice


@dataclass(kw_only=True)
class WandbConfig:
    # Also show the metrics in this Weights & Biases project.
    project: str | None = None
    # The user or team that owns it. None takes your default.
    entity: str | None = None
    # `offline` leaves a folder for `wandb sync` when the run ends. `online` sends metrics as they come.
    mode: str = "offline"


@dataclass(kw_only=True)
class TrackingConfig:
    # By default MLFLOW_TRACKING_URI, or else SQLite beside the runs.
    uri: str | None = None
    experiment: str = "rlx"
    # Also write the metrics for TensorBoard, in the run's tensorboard/.
    tensorboard: bool = False
    wandb: WandbConfig = field(default_factory=WandbConfig)

    @property
    def views(self) -> list[str]:
        """Those beside MLflow. Each is the name of a package, of an extra, and of a folder in the run."""
        return ["tensorboard"] * self.tensorboard + ["wandb"] * (self.wandb.project is not None)

    def check(self) -> None:
        require(self.experiment.strip(), "tracking.experiment", self.experiment, "a name")
        require_choice("tracking.wandb.mode", self.wandb.mode, ("offline", "online"))
        if (project := self.wandb.project) is not None:
            usable = project.strip() and re.fullmatch(r"[^/\\#?%:]{1,128}", project)
            require(usable, "tracking.wandb.project", project, r"up to 128 characters, with none of /\#?%:")
        for view in self.views:
            if not any(distributions(name=view)):
                raise RlxError(f"tracking.{view} needs a package that is not installed: pip install {view}")
