import itertools
import re
import runpy
import shlex
import subprocess
import sys
from dataclasses import asdict

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from needs import ROOT

import rlx
from rlx.cli.main import parser
from rlx.config.compose import compose
from rlx.config.convert import flatten
from rlx.config.schema import Config
from rlx.plan import plan

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_settings_page_is_current():
    generator = runpy.run_path(str(ROOT / "docs/make_settings.py"))
    assert generator["PAGE"].read_text() == generator["page"](), "run python docs/make_settings.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_site_builds_with_every_page_and_anchor(tmp_path):
    build = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    done = subprocess.run(build, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert 'href="tutorial.html"' in (tmp_path / "index.html").read_text()


def test_the_manual_leaves_nothing_out():
    readme, api, trainers = (
        (ROOT / name).read_text() for name in ("README.md", "docs/python.md", "docs/trainers.md")
    )
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
    assert [name for name in rlx.__all__ if f"`rlx.{name}" not in api] == []
    assert [file.stem for file in ROOT.glob("conf/trainer/*") if f"`{file.stem}`" not in trainers] == []


def save_files(page, folder):
    """The blocks that follow words such as: Save this as `reward.py`:"""
    blocks = re.findall(r"as\s`([\w./]+)`:\n\n```\w+\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    for name, text in blocks:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def test_the_tutorials_files_work(cli, tmp_path, monkeypatch):
    save_files(ROOT / "docs/tutorial.md", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RLX_CONFIG_DIR", str(tmp_path))
    runpy.run_path("make_data.py")
    assert "Training on 3,600 tasks" in cli("check", "experiment=letters", "--rows", 2)
    by_rank = runpy.run_path("method.py")["by_rank"]
    assert by_rank(rlx.Group(rewards=[0.2, 1.0, 0.4])) == [-1.0, 1.0, 0.0]


def test_the_example_site_file_is_valid(monkeypatch):
    monkeypatch.setenv("RLX_SITE", str(ROOT / "examples/site.yaml"))
    cfg = compose([])
    cfg.check()
    assert cfg.launcher.resources("grade").partition == "cpu"


def commands(page):
    text = re.sub(r"\\\n", " ", page.read_text())
    lines = re.findall(r"^ *((?:python launch\.py|rlx) .*)", "\n".join(code_blocks(text)), re.MULTILINE)
    return [shlex.split(line.replace("python launch.py", "rlx launch"), comments=True) for line in lines]


def code_blocks(text):
    return re.findall(r"^```(?:sh|bash)\n(.*?)^```", text, re.MULTILINE | re.DOTALL) + re.findall(
        r"(?<=\n\n)(?: {4}.*\n)+", text
    )


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_commands_parse_and_their_settings_work_together(page, monkeypatch, tmp_path):
    if page.name == "tutorial.md":
        save_files(page, tmp_path)
        monkeypatch.setenv("RLX_CONFIG_DIR", str(tmp_path))
    for _, name, *words in commands(page):
        words = list(itertools.takewhile(lambda word: word not in ("|", ">"), words))
        if name != "launch":
            # argparse leaves over the overrides that follow a flag.
            known, rest = parser().parse_known_args([name, *words])
            assert all("overrides" in known and re.match(r"\+?\w[\w.@]*=", word) for word in rest), words
            continue
        if words[0] == "--config-dir":
            monkeypatch.setenv("RLX_CONFIG_DIR", str(ROOT / words[1]))
            words = words[2:]
        overrides = OverridesParser.create().parse_overrides([word for word in words if word != "-m"])
        first_run = [
            f"{each.get_key_element()}={next(each.sweep_string_iterator())}"
            if each.is_choice_sweep()
            else each.input_line
            for each in overrides
            if not (each.key_or_group.startswith("hydra") or each.is_interval_sweep())
        ]
        cfg = compose(first_run)
        cfg.check()
        assert plan(cfg).stages


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_setting_that_is_named_exists(page):
    defaults = asdict(Config())
    known = flatten(defaults)
    # Mappings and optional sections take any key.
    open_ended = [
        *(key for key, value in known.items() if value in (None, {})),
        "team.agents",
        "eval.variants",
    ]
    open_ended += ["eval.datasets", "engine.options", "launcher.env", "launcher.additional_parameters"]
    named = re.findall(rf"`\+?((?:{'|'.join(defaults)})(?:\.\w+)+)", page.read_text())
    unknown = [
        name
        for name in named
        if not any(f"{key}.".startswith(f"{name}.") for key in known)
        and not any(f"{name}.".startswith(f"{key}.") for key in open_ended)
        and not name.endswith((".py", ".safetensors", ".parquet", ".json"))
    ]
    assert unknown == []
