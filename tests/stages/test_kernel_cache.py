"""Compiled kernels from job to job. A tuning result stands in for them, since compiling takes a minute."""

import pytest
import torch._inductor.runtime.autotune_cache  # noqa: F401
from torch.compiler._cache import CacheArtifactManager

from rlx.stages.kernel_cache import keeping_kernels


@pytest.fixture
def job(tmp_path, monkeypatch):
    def run(node, compiles=None, meanwhile=lambda: None):
        """Returns what torch's cache on that node held when the work began."""
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / node))
        with CacheArtifactManager.with_fresh_cache(), keeping_kernels(tmp_path / "kernels", saves=True):
            found = [file.name for file in tmp_path.glob(f"{node}/*")]
            if compiles:
                CacheArtifactManager.record_artifact("autotune", compiles, {"warps": 4})
            meanwhile()
        return found

    return run


def test_the_first_job_to_end_with_kernels_hands_them_to_other_nodes(job):
    assert job("a") == []
    assert job("b", compiles="slower", meanwhile=lambda: job("c", compiles="quicker")) == []
    assert job("d") == ["quicker"]


def test_damaged_kernels_are_not_loaded(job, tmp_path, caplog):
    job("a", compiles="kernel")
    file = tmp_path / "kernels/kernels.bin"
    file.write_bytes(file.read_bytes().replace(b"4", b"8"))
    assert job("b") == [] and "compiled anew" in caplog.text
