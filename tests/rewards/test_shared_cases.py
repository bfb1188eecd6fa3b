"""The shared programs and file layouts, from their files to their grades."""

import json

import pytest
from needs import ROOT, shared
from omegaconf import OmegaConf

from rlx.data.config import DatasetConfig
from rlx.data.loading import all_tasks
from rlx.errors import RlxError
from rlx.models.config import PromptConfig
from rlx.models.prompts import render_prompt
from rlx.rewards.grader import Attempt


class NoTemplate:
    chat_template = None


def tasks(path, preset="custom"):
    settings = OmegaConf.to_container(OmegaConf.load(ROOT / f"conf/dataset/{preset}.yaml"))
    return list(all_tasks(DatasetConfig(**settings | {"path": str(path)})))


def verdicts(grader, pairs):
    grades = grader.grade([Attempt(task, "", text, [], [], False) for task, text in pairs])
    return [grade.correct for grade in grades]


def test_the_programs_get_the_verdicts_due(grader, tmp_path):
    cases = list(map(json.loads, shared("cases/code.jsonl").read_text().splitlines()))
    pairs = []
    for case in cases:
        (path := tmp_path / "row.jsonl").write_text(json.dumps(case["row"]))
        pairs.append((*tasks(path), case["completion"]))
    graded = zip(cases, verdicts(grader, pairs), strict=True)
    assert [case["id"] for case, correct in graded if correct != case["correct"]] == []


def test_the_layouts_are_shown_and_graded_with_no_settings(grader):
    listing = shared("cases/files/cases.json")
    for case in json.loads(listing.read_text()):
        path, layout = listing.with_name(case["file"]), case["layout"]
        if layout == "unescaped-latex":
            with pytest.raises(RlxError, match=r"unescaped-latex\.jsonl, line \d.*one backslash"):
                tasks(path)
            continue
        read = tasks(path, "math" if layout == "rare-empty-answer" else "custom")
        [task] = [task for task in read if task.id == case["id"]]
        prompt = render_prompt(NoTemplate, PromptConfig(format="chatml"), task)
        assert all(text in prompt for text in case["prompt_has"]), layout
        assert all(prompt.count(text) == 1 for text in [*case["prompt_once"], "<|im_start|>user"]), layout
        assert verdicts(grader, [(task, case["right"]), (task, case["wrong"])]) == [True, False], layout
