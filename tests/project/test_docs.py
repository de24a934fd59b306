"""Each page's `sh`, `console` and `python` blocks run, in order, and print what the page shows.
Blocks marked `text` need other hardware, or take minutes."""

import os
import re
import sys

import pytest
from support import ROOT, run

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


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
    for session in re.split(r"^\$ ", "".join(blocks(page, "console")), flags=re.MULTILINE)[1:]:
        command, *shown = session.splitlines()
        assert_shows(shown, run("bash", "-c", command, **options).stdout)
    program = "".join(blocks(page, "python"))
    printed = run(sys.executable, "-c", program, **options).stdout.splitlines()
    assert printed == re.findall(r"^print\(.*\n# (.*)", program, re.MULTILINE)


def shape_of(line):
    """Without what varies by machine or by run: figures, paths, rules and the search's verdicts."""
    line = re.sub(r"no better than before|busy machine; no change|\S+ times as fast", "", line)
    line = re.sub(r"\b(yes|no|built|cached|aarch64)\b|\S*[\d/─]\S*", "", line)
    return line.split()


def assert_shows(shown, printed):
    lines = map(shape_of, printed.splitlines())
    # Each is looked for after the one before it.
    assert [line for line in shown if line != "…" and shape_of(line) not in lines] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
