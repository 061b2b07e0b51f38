"""The docs' examples run, their commands parse, and their links lead somewhere.

Blocks fenced as `py` need a GPU, a cluster or a download, and are only compiled. A `text` block
right after a `python` block is what that prints, where `...` stands for anything.

Run this file to draw the tutorials' pictures again.
"""

import contextlib
import doctest
import io
import re
import shlex
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import ctrlfast as cf
from ctrlfast._cli import _build_parser

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TUTORIALS = [page for page in PAGES if page.parent.name == "tutorials"]


def blocks(page, language):
    """Each block's code, and the output that the page shows for it."""
    pattern = rf"^```{language}\n(.*?)^```\n(?:\n```text\n(.*?)^```)?"
    return re.findall(pattern, page.read_text("utf-8"), re.M | re.S)


def having(language):
    pages = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def run(page):
    names, threads = {"__name__": "example"}, cf.info()["threads"]
    try:
        for code, shown in blocks(page, "python"):
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(compile(code, page.name, "exec"), names)
            flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
            same = doctest.OutputChecker().check_output(shown, printed.getvalue(), flags)
            assert same or not shown, f"{code}\nprints\n\n{printed.getvalue()}"
    finally:
        cf.set_num_threads(threads)
        plt.close("all")


@having("(?:python|py)")
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for code, _ in blocks(page, "py"):
        compile(code, page.name, "exec")
    run(page)
    if page in TUTORIALS:
        pictures = set(re.findall(r"\]\(\.\./images/(.*?)\)", page.read_text("utf-8")))
        assert pictures
        assert pictures == {path.name for path in tmp_path.glob("*.png")}


def test_commands_parse():
    scripts = [code.replace("\\\n", "") for page in PAGES for code, _ in blocks(page, "sh")]
    commands = re.findall(r"^ctrlfast ([^|>\n]*)", "".join(scripts), re.M)
    assert commands
    parser = _build_parser()
    for command in commands:
        assert parser.parse_args(shlex.split(command, comments=True)).run


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text("utf-8"), flags=re.S)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


if __name__ == "__main__":
    with contextlib.chdir(ROOT / "docs" / "images"):
        for tutorial in TUTORIALS:
            run(tutorial)
