"""Run the manual, and hold it to the commands' flags.

`sh` blocks are commands, `python` blocks are scripts, and a named block is a file. An `output` block is what
the block before it prints. A command that should not exit 0 ends in a comment such as `# exits 1`.
"""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from partitioner import cli
from verifier import cli as verify_cli

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "benchmarks" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w+) ?(\S*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
MESSAGE = re.compile(r"^(?:warning|error): .*\n(?:  .*\n)*", re.MULTILINE)
VERSION_OR_FIGURE = re.compile(r"(\d+\.\d+\.\d+)|(\d+\.\d+(?:e[-+]\d+)?)")
FLAG = re.compile(r"(?<![\w-])--?[a-z][\w-]*")
PARSERS = {
    "partition": cli.split_parser(),
    "partition inspect": cli.inspect_parser(),
    "partition extract": cli.extract_parser(),
    "partition merge": cli.merge_parser(),
    "verify": verify_cli.verify_parser(),
}


@pytest.fixture
def shell(run, capfd, monkeypatch):
    """Run one line of an `sh` block, in this process where it can be, and return what it prints."""

    def python(script, *words):
        monkeypatch.setattr(sys, "argv", [script, *words])
        capfd.readouterr()
        try:
            runpy.run_path(script, run_name="__main__")
        except SystemExit as stop:
            return stop.code, *capfd.readouterr()
        return 0, *capfd.readouterr()

    def execute(program, *words):
        if program in PARSERS:
            return run(program, *words)
        if program == "python":
            return python(*words)
        path = shutil.which(program, path=Path(sys.executable).parent) or program
        done = subprocess.run([path, *words], capture_output=True, text=True)
        return done.returncode, done.stdout, done.stderr

    def command(line):
        status, out, err = execute(*shlex.split(line, comments=True))
        assert status == int(line.partition("# exits ")[2] or 0), f"{line}\n{out}{err}"
        return "".join(MESSAGE.findall(err)) + out  # without progress, or a vendor's logs

    return command


def is_shown(printed, shown):
    """`...` stands for any lines. Versions may differ, and fractions a little, as processors round apart."""
    pattern, figures = "", []
    for line in shown.splitlines():
        if line == "...":
            pattern += r"(?:.*\n)*?"
            continue
        pieces = VERSION_OR_FIGURE.split(" ".join(line.split()))
        for text, version, figure in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=False):
            pattern += re.escape(text) + (r"\S+" if version else r"(\d+(?:\.\d+)?(?:e[-+]\d+)?)")
            figures += [] if version else [float(figure)]
        pattern += re.escape(pieces[-1]) + r"\n"
    found = re.fullmatch(pattern, "".join(" ".join(line.split()) + "\n" for line in printed.splitlines()))
    return bool(found) and list(map(float, found.groups())) == pytest.approx(figures, rel=0.05, abs=1e-5)


@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        ("PASS:   3 parts\nerror 0.251, by tool 1.2.3\nReport", True),
        ("PASS: 3 parts\n...", True),
        ("PASS: 3 parts", False),
        ("PASS: 4 parts\n...", False),
        ("...\nerror 0.5, by tool 1.2.10\n...", False),
        ("...\nReport\n...\nPASS: 3 parts", False),
    ],
)
def test_shown_output_may_leave_lines_out_but_not_differ(shown, expected):
    assert is_shown("PASS: 3 parts\nerror 0.25, by tool 1.2.10\nReport\n", shown) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if re.search("^```(sh|python)", page.read_text(), re.MULTILINE)],
    ids=lambda page: page.name,
)
def test_the_documented_commands_work_and_print_what_is_shown(page, shell):
    demo = shell(shlex.join(["python", str(ROOT / "examples" / "demo.py"), "."]))
    assert "on npu" in demo and Path(demo.rpartition("Report: ")[2].strip()).exists()
    printed = ""
    for language, name, text in BLOCK.findall(page.read_text()):
        if name:
            Path(name).write_text(text)
        elif language == "python":
            Path("example.py").write_text(text)
            printed = shell("python example.py")
        elif language == "sh":
            printed = "".join(map(shell, text.splitlines()))
        elif language == "output":
            assert is_shown(printed, text), f"{page.name} shows:\n{text}\nbut this was printed:\n{printed}"


def flags_of(parser):
    return {flag for action in parser._actions for flag in action.option_strings}


def flag_rows(heading):
    """Return the cells of each row of the tables under one heading of the command reference."""
    section = (ROOT / "docs" / "commands.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return [row.split(" | ") for row in re.findall(r"^\| (`-.*) \|$", section, re.MULTILINE)]


@pytest.mark.parametrize("command", PARSERS)
def test_each_command_lists_all_of_its_flags_and_no_others(command):
    rows = flag_rows("Every command") + flag_rows(command)
    listed = [flag for spelling, *_ in rows for flag in FLAG.findall(spelling)]
    assert sorted(listed) == sorted(flags_of(PARSERS[command]))
    for spelling, default, meaning in flag_rows(command):
        assert default and "](" in meaning, f"{spelling} needs its default, and a link to more"


@pytest.mark.parametrize("command", PARSERS)
def test_the_reference_gives_the_choices_and_defaults_that_the_help_does(command):
    for spelling, default, _ in flag_rows(command):
        action = PARSERS[command]._option_string_actions[FLAG.search(spelling)[0]]
        assert all(choice in spelling for choice in action.choices or ()), spelling
        if stated := re.search(r"\(default: (\w+)[,)]", action.help):
            assert re.match(rf"`?{stated[1]}\b", default), spelling


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_command_is_never_shown_with_a_flag_that_it_lacks(page):
    """This reaches the commands that cannot be run here: those in the text, and those on real models."""
    commands = r"(?:^\$? ?|`|: )(partition(?: inspect| extract| merge)?|verify) ([^`\n]*)"
    for command, words in re.findall(commands, page.read_text(), re.MULTILINE):
        assert set(FLAG.findall(words)) <= flags_of(PARSERS[command]), f"{command} {words}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_the_readme_lists_every_page(page):
    assert page == PAGES[0] or f"({page.relative_to(ROOT).as_posix()})" in PAGES[0].read_text()
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            assert anchor in [
                re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")  # as GitHub does
                for title in re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            ]
