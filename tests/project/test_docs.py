"""Run the manual: `sh` blocks are commands, `python` blocks are scripts, and a named block is a file."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from partitioner.cli import arguments
from verifier import cli

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w+) ?(\S*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def succeed(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "```sh" in page.read_text() or "```python" in page.read_text()],
    ids=lambda page: page.name,
)
def test_the_documented_commands_work(page):
    demo = succeed(sys.executable, ROOT / "examples" / "demo.py", ".")
    assert "on npu" in demo and Path(demo.rpartition("Report: ")[2].strip()).exists()
    if page.name == "README.md":
        os.rename("parts", "demo_parts")
    for language, name, text in BLOCK.findall(page.read_text()):
        if name:
            Path(name).write_text(text)
        elif language == "python":
            succeed(sys.executable, "-c", text)
        for program, *words in map(shlex.split, text.splitlines() if language == "sh" else ()):
            succeed(program if program == "cp" else Path(sys.executable).with_name(program), *words)


def test_every_flag_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    parsers = [
        arguments.split_parser(),
        arguments.inspect_parser(),
        arguments.extract_parser(),
        arguments.merge_parser(),
        cli._parser(),
    ]
    flags = {flag for parser in parsers for action in parser._actions for flag in action.option_strings}
    assert {flag for flag in flags if not re.search(rf"{flag}(?![\w-])", manual)} <= {
        "-h",
        "--help",
        "--version",
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_the_readme_lists_every_page(page):
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            assert anchor in [
                re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")  # as GitHub does
                for title in re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            ]
