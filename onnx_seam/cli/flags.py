"""Turn declared options into command-line flags, and read a command line."""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from onnx_seam import __version__
from onnx_seam.cli.exit_status import ERROR, run_command
from onnx_seam.util.messages import did_you_mean
from onnx_seam.util.notation import CommaList
from onnx_seam.util.options import CUTS, FLAG, NUMBER, Option


def new_parser(name: str, operands: str, description: str, epilog: str | None) -> argparse.ArgumentParser:
    """Make a parser with the flags that every command has.

    Flags that are not given stay out of the result, so that the Python function's defaults apply.
    """
    parser = _Parser(
        prog=name,
        usage=f"{name} {operands} [options]",
        description=description,
        epilog=epilog,
        formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, max_help_position=34),
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"onnx-seam {__version__}")
    parser.add_argument("-v", "--verbose", action="count", help="log what is being tried; -vv adds detail")
    return parser


def add_flags(parser: argparse.ArgumentParser, options: Iterable[Option]) -> None:
    """Add a flag for each option, under its section's heading in --help."""
    sections: dict[str, Any] = {"": parser}
    for option in options:
        if option.section not in sections:
            sections[option.section] = parser.add_argument_group(option.section)
        add = sections[option.section].add_argument
        add(option.flag, *option.aliases, help=option.help, **_argparse_keywords(option))
        if option.value_type is CUTS:
            literal = _argparse_keywords(option) | {"dest": option.name, "nargs": "+", "metavar": "NAME"}
            add("--cut", help="end one part at all of these names together; repeatable", **literal)


def parse(parser: argparse.ArgumentParser, words: Sequence[str]) -> dict[str, Any]:
    """Read a command line into keywords, or exit with the cause and the nearest flag."""
    flags = {flag: action for action in parser._actions for flag in action.option_strings}
    options, extra = parser.parse_known_args(_join_values(words, flags))
    if extra:
        hint = did_you_mean(extra[0].partition("=")[0], flags) if extra[0].startswith("-") else ""
        parser.error(f"unexpected argument {extra[0]!r}. {hint}".strip())
    return vars(options)


def _join_values(words: Sequence[str], flags: dict[str, argparse.Action]) -> list[str]:
    """Join what argparse would misread: a value that starts with a dash, and a list typed as `a, b`."""
    joined: list[str] = []
    for word in words:
        last = joined[-1] if joined else ""
        wants_value = last in flags and flags[last].nargs != 0
        is_list = any(earlier.partition("=")[0] in ("--cuts", "--ops", "--shape") for earlier in joined[-2:])
        is_flag = word.startswith("--") or word in flags or is_verbose_flag(word)
        if wants_value and word.startswith("-") and not is_flag:
            joined[-1] += f"={word}"
        elif is_list and last.endswith(",") and not word.startswith("-"):
            joined[-1] += word
        else:
            joined.append(word)
    return joined


def is_verbose_flag(word: str) -> bool:
    return re.fullmatch("-v+|--verbose", word) is not None


def decode_name(word: str) -> str:
    """Read a word as UTF-8, as the names in a model are, if the locale could not decode it."""
    is_undecoded = any("\udc80" <= letter <= "\udcff" for letter in word)
    return os.fsencode(word).decode(errors="replace") if is_undecoded else word


def _argparse_keywords(option: Option) -> dict[str, Any]:
    """Tell argparse how to read an option's value."""
    form = option.value_type
    if form is FLAG:
        return {"action": "store_true"}
    keywords: dict[str, Any] = {"metavar": option.metavar, "choices": option.choices}
    if form is NUMBER:
        keywords["type"] = float
    elif form.holds_names:
        keywords["type"] = decode_name
    if form is CUTS:
        keywords["action"] = _AppendCut
    elif form.takes_many:
        keywords |= {"action": "extend", "nargs": "*" if form.may_be_bare else "+"}
    elif form.is_repeatable:
        keywords["action"] = "append"
    return keywords


class _AppendCut(argparse.Action):
    """Collects --cuts and --cut in the order given."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        item = CommaList(values) if isinstance(values, str) else values
        namespace.cuts = [*getattr(namespace, "cuts", []), item]


class _Parser(argparse.ArgumentParser):
    """An argument parser whose errors, help and exit statuses are like those of the commands."""

    _printed = ""

    def error(self, message: str) -> NoReturn:
        self.exit(ERROR, f"error: {message}\n  For help: {self.prog} --help\n")

    def _print_message(self, message: str, file: object = None) -> None:
        """Keep the help or the version for `exit`, since argparse hides a failure to print them."""
        self._printed += message

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        """Leave as the commands do, since the help or the message may have nowhere to go."""

        def finish() -> int:
            sys.stdout.write(self._printed)
            sys.stderr.write(message or "")
            return status

        sys.exit(run_command(finish, owns_process=False))
