"""Whichever file of one run is damaged, the folder's other runs are still shown."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
from fabricate import advance, new_launch

from rlx.runs.launch import Outcome
from rlx.runs.publish import write_json

# Each of these is read in a way of its own.
FILES = [
    *("run.json", "config.yaml", "tracking.json", "_manifest.json"),
    *(f"launches/0001/{name}" for name in ("config.yaml", "launch.json", "windows/000001.json")),
    *(f"launches/0001/outcome/{name}" for name in ("outcome.json", "_manifest.json")),
    *(f"epochs/0001/train/{name}" for name in ("_manifest.json", "_metrics.json")),
    *(f"epochs/0001/eval_grade/0000/{name}" for name in ("_totals.json", "trajectories.parquet")),
]
DAMAGES = [lambda whole: whole[: len(whole) // 2], lambda whole: bytes(len(whole)), lambda _: b"{}", None]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for name in ("sound", "hurt"):
        launch = new_launch(folder / name, epochs=1, model={"architecture": "llama"})
        advance(launch, 1)
        write_json(launch.window_file(1), {"prepare": "7"})
        write_json(launch.run.path / "tracking.json", {"problem": None})
        launch.decide(Outcome("completed"))
        launch.closed.touch()
    return folder


@pytest.mark.parametrize("name", FILES)
def test_one_damaged_file_hides_no_other_run(cli, folder, tmp_path, name):
    file = folder / "hurt" / name
    whole = file.read_bytes()
    try:
        for damage in DAMAGES:
            file.write_bytes(damage(whole)) if damage else file.unlink()
            assert "sound  completed  1/1     50.0%" in cli("status", folder).replace(
                "completed   ", "completed  "
            )
            reported = json.loads(cli("report", folder, "--json", "--html", tmp_path / "page.html"))
            assert reported[0]["run"] == "sound" and reported[0]["scores"]["greedy"]["last"]["epoch"] == 1
    finally:
        file.write_bytes(whole)


def test_damaged_settings_are_named_and_their_copy_stands_in(cli, tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "runs/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    run = tmp_path / "format-1"
    before = cli("status", run, "--json")
    settings = run / "launches/0001/config.yaml"
    # This half is still YAML.
    settings.write_text(settings.read_text().partition("\ntrainer:")[0])
    assert cli("status", run, "--json") == before
    shutil.copy(run / "run.json", run / "config.yaml")
    settings.write_text("")
    assert "launches/0001/config.yaml is damaged" in cli.refusal("status", run)
