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


def assert_shows(shown, printed):
    """Word for word, numbers included. `…` stands for anything."""
    lines = (" ".join(line.split()) for line in printed.splitlines())
    patterns = (".*".join(map(re.escape, " ".join(line.split()).split("…"))) for line in shown)
    wanted = [pattern for pattern in patterns if pattern != ".*" and "─" not in pattern]
    # Each is looked for after the one before it.
    assert [each for each in wanted if not any(re.fullmatch(each, line) for line in lines)] == []


def test_a_wrong_number_is_noticed():
    assert_shows(["OK: 3 in … cases"], "OK: 3 in 142 cases")
    with pytest.raises(AssertionError):
        assert_shows(["OK: 4 in … cases"], "OK: 3 in 142 cases")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], path
