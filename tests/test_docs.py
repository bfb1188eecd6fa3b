import re
import runpy

import pytest
from needs import ROOT

from rlx.config.compose import compose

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
