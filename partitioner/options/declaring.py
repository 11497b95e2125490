"""How an option is declared: as a field of a small record, whose name is the Python keyword.

The command-line flag, the suite key and the command that repeats a run all follow from that field.
"""

from __future__ import annotations

from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar


@dataclass(frozen=True)
class Form:
    """The kind of value that an option takes."""

    toml_types: tuple[type, ...]
    wanted: str  # how a message asks for it
    is_repeatable: bool = False
    takes_many: bool = False  # several words after one flag
    may_be_bare: bool = False  # or no word at all
    holds_names: bool = False  # of tensors or nodes, which are UTF-8 whatever the locale
    is_path: bool = False


FLAG = Form((bool,), "true or false")
WHOLE = Form((int,), "a whole number")
NUMBER = Form((int, float), "a number")
NUMBERS = Form((str, list, int, float), "a number, or a list of them")
SIZE = Form((int, str), 'a size, such as "200MB"')
TEXT = Form((str,), "a quoted string")
TEXTS = Form((str, list), "a quoted string, or a list of them", is_repeatable=True)
PATH = replace(TEXT, is_path=True)
PATHS = replace(TEXTS, is_path=True)
SAMPLES = replace(PATHS)  # in Python, the samples themselves may stand in for the paths
WORDS = replace(TEXTS, takes_many=True)
NAMES = replace(WORDS, holds_names=True)
NAMES_OR_NONE = replace(NAMES, may_be_bare=True)
CUTS = replace(TEXTS, holds_names=True)
SETTINGS = Form((dict, list, str), "a table of names and values", is_repeatable=True, holds_names=True)
LISTS = replace(SETTINGS, wanted="a table of names and lists")  # each spelt NAME=A,B


@dataclass(frozen=True)
class Option:
    form: Form
    metavar: str | None
    help: str
    choices: tuple[str, ...] | None
    aliases: tuple[str, ...]
    in_suites: Form | None  # None if a suite may not set it
    is_repeated: bool  # by the command that repeats a run
    name: str = ""
    default: Any = None
    section: str = ""

    @property
    def flag(self) -> str:
        return flag_of(self.name)


def flag_of(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


@dataclass(frozen=True)
class Group:
    """A record of options that belong together."""

    section: ClassVar[str] = ""  # its heading in --help

    @classmethod
    def declared(cls, *only: str) -> list[Option]:
        """Return its options, or those named, for a command that takes only some."""
        return [
            replace(item.metadata["option"], name=item.name, default=item.default, section=cls.section)
            for item in fields(cls)
            if item.name in only or not only
        ]

    def given(self) -> list[tuple[Option, Any]]:
        """Return the options that are not at their defaults, with their values."""
        values = ((each, getattr(self, each.name)) for each in self.declared())
        return [
            (each, value)
            for each, value in values
            if value is not None and (each.default is None or value != each.default)
        ]


def option(
    form: Form,
    metavar: str | None,
    help: str,
    *,
    default: Any = None,
    choices: tuple[str, ...] | None = None,
    aliases: tuple[str, ...] = (),
    in_suites: Form | bool = True,
    is_repeated: bool = True,
) -> Any:
    """Declare a field of a Group. `in_suites` may give the form that the option has there instead."""
    suite_form = in_suites if isinstance(in_suites, Form) else form if in_suites else None
    declaration = Option(form, metavar, help, choices, aliases, suite_form, is_repeated)
    return field(default=default, metadata={"option": declaration})


def switch(help: str, *, in_suites: bool = True) -> Any:
    return option(FLAG, None, help, default=False, in_suites=in_suites)
