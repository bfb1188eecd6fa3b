"""Choosing an engine, and the life of a child process. None of this needs vLLM."""

import os
import select
import subprocess
import sys

import pytest

from rlx import RlxError
from rlx.models.config import ModelConfig
from rlx.processes import Child
from rlx.serving import sampler
from rlx.serving.config import EngineConfig
from rlx.serving.vllm import child_environment

CAUSAL = ModelConfig(architecture="qwen2").family
LINK = "import os, sys, time, multiprocessing.connection as c; link = c.Connection(int(sys.argv[1]))\n"


@pytest.mark.parametrize(
    ("name", "family", "gpus", "installed", "expected"),
    [
        ("auto", CAUSAL, True, True, True),
        ("auto", CAUSAL, False, True, False),
        ("auto", CAUSAL, True, False, False),
        ("auto", ModelConfig(architecture="sdar").family, True, True, False),
        ("rlx", CAUSAL, True, True, False),
        ("vllm", CAUSAL, False, True, True),
    ],
)
def test_when_vllm_is_chosen(monkeypatch, name, family, gpus, installed, expected):
    monkeypatch.setattr(sampler, "_has_vllm", lambda python: installed)
    assert sampler.uses_vllm(EngineConfig(name=name), family, gpus) == expected


def test_an_engine_that_cannot_start_is_refused(tmp_path):
    bare = tmp_path / "python"
    bare.write_text(f'#!/bin/sh\nexec {sys.executable} -IS "$@"\n')
    bare.chmod(0o755)
    for engine, family, message in [
        (EngineConfig(name="vllm"), ModelConfig(architecture="llada").family, "no diffusion model"),
        (EngineConfig(python=str(bare)), CAUSAL, "vLLM is not installed"),
        (EngineConfig(python=str(tmp_path / "none")), CAUSAL, "Cannot run"),
        (EngineConfig(options={"logprobs_mode": "raw_logits"}), CAUSAL, "left to rlx"),
        (EngineConfig(options={"hf_token": "secret"}), CAUSAL, "Export HF_TOKEN"),
    ]:
        with pytest.raises(RlxError, match=message):
            sampler.check_engine(engine, family)


def test_vllm_sees_its_own_gpus_and_no_rank(monkeypatch):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT", "TORCHELASTIC_RUN_ID"):
        monkeypatch.setenv(name, "rank")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,GPU-ab,7")
    environment = child_environment(sys.executable, [2, 3])
    assert "rank" not in environment.values()
    # That sampler would need nvcc.
    assert environment["VLLM_USE_FLASHINFER_SAMPLER"] == "0"
    assert environment["CUDA_VISIBLE_DEVICES"] == "GPU-ab,7"
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert child_environment(sys.executable, [2, 3])["CUDA_VISIBLE_DEVICES"] == "2,3"


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("link.send({'error': 'no room'}); time.sleep(600)", "It failed: no room"),
        ("os._exit(3)", "It exited with status 3"),
        # Its own child keeps the link open.
        ("os._exit(4) if os.fork() else time.sleep(600)", "It exited with status 4"),
    ],
)
def test_a_failed_child_is_an_error(script, message):
    child = Child("It", [sys.executable, "-c", LINK + script], os.environ)
    with pytest.raises(RlxError, match=message):
        for _ in range(600):
            child.receive(0.1)
    child.kill()


def test_a_child_and_its_own_children_die_with_a_killed_parent():
    grandchild = LINK + "os.fork() or link.send({'pid': os.getpid()}); time.sleep(600)"
    script = (
        "import os, sys; from rlx.processes import Child\n"
        f"child = Child('It', [sys.executable, '-c', {grandchild!r}], os.environ)\n"
        "print(child.process.pid, child.receive(60)['pid'], flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as parent:
        watched = [os.pidfd_open(int(pid)) for pid in parent.stdout.readline().split()]
        assert len(watched) == 2 and not select.select(watched, [], [], 0)[0]
        parent.kill()
    for process in watched:
        assert select.select([process], [], [], 20)[0]
        os.close(process)
