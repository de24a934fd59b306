"""Each page's `sh` and `python` blocks run, in order. Blocks marked `text` need other hardware,
or take minutes."""

import os
import re
import sys

import pytest
from support import ROOT, run

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "(?:sh|python)")], ids=lambda page: page.name
)
def test_examples(page, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    options = {
        "cwd": tmp_path,
        "env": {"PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])},
    }
    run("bash", "-ec", "".join(blocks(page, "sh")), **options)
    run(sys.executable, "-c", "".join(blocks(page, "python")), **options)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
