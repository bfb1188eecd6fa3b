import itertools
import re
import runpy
import shlex
from dataclasses import asdict

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from needs import ROOT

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
def test_commands_parse_and_their_settings_work_together(page, monkeypatch):
    for _, name, *words in commands(page):
        words = list(itertools.takewhile(lambda word: word not in ("|", ">"), words))
        if name != "launch":
            parser().parse_args([name, *words])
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
