import os

from hypothesis import settings

os.environ.update(
    MLFLOW_DISABLE_TELEMETRY="true",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",
    # The developer's own site file and tracking server stay out of the tests.
    RLX_SITE=os.devnull,
    XDG_CONFIG_HOME=os.devnull,
)
for name in ("MLFLOW_TRACKING_URI", "RLX_CONFIG_DIR"):
    os.environ.pop(name, None)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
