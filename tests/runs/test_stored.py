"""Runs that a release stored must keep opening. An archive here is never made again: a new format adds one.

format-1 is a smoke run of trainer=tracerl_value with a warm start, stopped inside the second of its three
epochs' training. Its launch's copy of the code is left out.
"""

import json
import tarfile
from pathlib import Path

import pytest
from harness import output_ids, weights
from inprocess import context, metric

import rlx
from rlx.errors import RlxError
from rlx.launchers.ending import complete
from rlx.launchers.resume import resume_request
from rlx.launchers.start import begin
from rlx.launchers.status import status
from rlx.runs.directory import FORMAT_VERSION, Run
from rlx.runs.launch import Launch
from rlx.stages.walk import walk


def unpack(version, folder):
    with tarfile.open(Path(__file__).with_name(f"format-{version}.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder / f"format-{version}"


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_half_finished_run_opens_and_finishes_with_nothing_redone(version, tmp_path):
    run = Run.open(unpack(version, tmp_path))
    assert status(run).state == "cancelled"
    rewards, first = metric(Launch.latest(run), "train/reward"), weights(run.weights(1))
    stored = output_ids(run.path, "epochs/*/*/0*/_manifest.json")
    assert len(rewards) == 1 and len(stored) == 16
    assert (run.epoch(2) / "progress/train-0000").is_dir()

    launch = begin(resume_request(run, []))
    with context(launch) as ctx:
        walk(ctx)
    assert complete(launch).state == "completed"
    assert stored.items() <= output_ids(run.path).items()
    assert metric(launch, "train/reward")[:1] == rewards and metric(launch, "train/steps") == [2, 2, 2]
    assert weights(run.final)["model.safetensors"] != first["model.safetensors"]
    assert rlx.load_policy(run.final).generate([[49]], rlx.Decoding(max_new_tokens=4))[0].tokens


def test_a_newer_format_is_refused(tmp_path):
    record = unpack(1, tmp_path) / "run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(RlxError, match=rf"format version {FORMAT_VERSION + 1}.*Upgrade rlx"):
        Run.open(record.parent)
