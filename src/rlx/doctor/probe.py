"""The checks that run where the stages will: `python -m rlx.doctor.probe FOLDER CHECK...`."""

import faulthandler
import json
import os
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

from rlx.config.convert import build, read_yaml
from rlx.config.schema import Config
from rlx.doctor.finding import Finding, first_line
from rlx.doctor.rehearsal import STEPS, Rehearsal
from rlx.errors import RlxError
from rlx.estimates.memory import may_run_code
from rlx.rewards.config import RewardConfig

# Starts each line of the job's output that is a finding.
MARK = "rlx-finding "
# Paths that jobs must be able to read.
PATHS = "paths.json"


def files(cfg: Config, folder: Path) -> Finding:
    host = socket.gethostname()
    if missing := [path for path in json.loads((folder / PATHS).read_text()) if not Path(path).exists()]:
        remedy = "Put it on a shared file system (HF_HOME moves the hub's cache), and into any container."
        return Finding("failed", "node", f"{host} does not see {missing[0]}", remedy)
    try:
        (folder / f"written-{os.getpid()}").write_text(host)
    except OSError as error:
        remedy = "Choose a runs_dir that compute nodes, and any container, can write to."
        return Finding("failed", "node", f"{host} cannot write to runs_dir: {error.strerror}", remedy)
    return Finding("ok", "node", f"{host} runs {sys.executable}, and writes to runs_dir")


def libraries(cfg: Config, folder: Path) -> Finding:
    try:
        import torch
        import transformers

        from rlx.training import zero
    except Exception as error:
        remedy = "Install rlx for this interpreter, or change launcher.python or launcher.setup."
        return Finding("failed", "libraries", f"{sys.executable}: {first_line(error)}", remedy)
    versions = (f"{each.__name__} {each.__version__}" for each in (torch, transformers, zero.deepspeed))
    return Finding("ok", "libraries", ", ".join(versions))


def gpus(cfg: Config, folder: Path) -> Finding:
    import torch

    if not torch.cuda.is_available():
        if torch.version.cuda is None and torch.version.hip is None:
            text = f"torch {torch.__version__} is built for CPUs only"
            return Finding("failed", "GPUs", text, "Install a CUDA build of torch in this environment.")
        remedy = (
            "Check `nvidia-smi` in a job: torch's CUDA must be no newer than the driver's. "
            "A container needs --nv."
        )
        return Finding("failed", "GPUs", f"torch for CUDA {torch.version.cuda} finds no GPU", remedy)
    try:
        ones = torch.ones(64, 64, device="cuda")
        (ones @ ones).sum().item()
    except RuntimeError as error:
        return Finding("failed", "GPUs", first_line(error), "Install a build of torch for this kind of GPU.")
    card = torch.cuda.get_device_properties(0)
    text = f"{torch.cuda.device_count()} x {card.name}, {card.total_memory / 1e9:.0f} GB"
    if not torch.cuda.is_bf16_supported(including_emulation=False):
        remedy = "Models run in float32 there, in twice the memory. Choose newer GPUs by launcher.constraint."
        return Finding("warning", "GPUs", f"{text}, without bfloat16", remedy)
    return Finding("ok", "GPUs", text)


def sandbox(cfg: Config, folder: Path) -> Finding:
    from rlx.rewards.preflight import preflight

    try:
        notes = preflight(RewardConfig(name="code", sandbox=cfg.reward.sandbox), {}, {"function"}, {"tests"})
    except RlxError as error:
        # Its message has the remedy.
        if may_run_code(cfg):
            return Finding("failed", "sandbox", "generated programs cannot be run", str(error))
        return Finding("warning", "sandbox", "it does not work, but these settings run no code", str(error))
    return Finding("ok", "sandbox", "\n".join(["a test program passes", *notes]))


def submitting(cfg: Config, folder: Path) -> Finding:
    from rlx.launchers import slurm
    from rlx.launchers.sbatch import outside_any_job, sbatch_flags

    try:
        with outside_any_job():
            slurm.call("sbatch", "--test-only", *sbatch_flags(cfg.resources("monitor")), "--wrap=true")
    except slurm.SlurmError as error:
        remedy = "Use launcher=allocation, or launcher.wait=true, which submits from the login node."
        return Finding("warning", "submitting", f"a compute node may not: {first_line(error)}", remedy)
    return Finding("ok", "submitting", "a compute node may queue the next epochs")


def tracker(cfg: Config, folder: Path) -> Finding:
    from rlx.doctor.site import check_tracker

    found = check_tracker(cfg)
    found = replace(found, text=f"from a compute node, {found.text}")
    remedy = "Training does not need it. `rlx ui` on the login node catches MLflow up."
    return found if found.level == "ok" else replace(found, level="warning", remedy=remedy)


CHECKS: dict[str, Callable[[Config, Path], Finding]] = {
    check.__name__: check for check in (files, libraries, gpus, sandbox, submitting, tracker)
}


def _say(name: str, finding: Finding) -> None:
    # In one write, since all ranks share the log.
    os.write(1, f"\n{MARK}{name} {json.dumps(asdict(finding))}\n".encode())


def _rehearse(name: str, rehearsal: Rehearsal) -> None:
    step = STEPS[name]

    def fail(cause: str) -> None:
        _say(name, Finding("failed", step.subject, f"on {socket.gethostname()}: {cause}", step.remedy))

    def give_up() -> None:
        faulthandler.dump_traceback()
        fail(f"no answer in {step.seconds} s")
        os._exit(1)

    watchdog = threading.Timer(step.seconds, give_up)
    watchdog.start()
    try:
        text = step.check(rehearsal)
    except Exception as error:
        # Each library has errors of its own, and every one of them is the finding.
        traceback.print_exc()
        fail(str(error) if isinstance(error, RlxError) else f"{type(error).__name__}: {first_line(error)}")
        os._exit(1)
    else:
        if os.environ["RANK"] == "0":
            _say(name, Finding("ok", step.subject, text))
    finally:
        watchdog.cancel()


def main(folder: str, *names: str) -> None:
    cfg = build(read_yaml(Path(folder, "config.yaml")))
    rehearsal = Rehearsal(cfg, Path(folder))
    for name in names:
        if name in STEPS:
            _rehearse(name, rehearsal)
        elif os.environ.get("LOCAL_RANK", "0") == "0":
            _say(name, CHECKS[name](cfg, Path(folder)))


if __name__ == "__main__":
    main(*sys.argv[1:])
    # Tearing down torch hangs if a peer has gone.
    os._exit(0)
