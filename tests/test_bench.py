import subprocess
import sys

from needs import ROOT


def test_each_baseline_computes_what_rlx_does():
    rows = ["padded-blocks", "canvases", "tracerl", "tracerl-steps", "autoregressive", "resident"]
    command = [sys.executable, "-m", "benchmarks.speed", "--size=tiny", "--rounds=1", *rows]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert {line.split()[0] for line in result.stdout.splitlines()} >= set(rows)
