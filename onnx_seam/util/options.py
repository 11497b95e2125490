"""How an option is declared: as a field of a small record, whose name is the Python keyword.

The command-line flag, the suite key and the command that repeats a run all follow from that field.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar

from onnx_seam.util.paths import to_utf8

IN_MEMORY = "<in memory>"  # stands for a model or a sample that has no path


@dataclass(frozen=True)
class ValueType:
    """The kind of value that an option takes."""

    toml_types: tuple[type, ...]
    description: str  # how a message asks for it
    is_repeatable: bool = False
    takes_many: bool = False  # several words after one flag
    may_be_bare: bool = False  # or no word at all
    holds_names: bool = False  # of tensors or nodes, which are UTF-8 whatever the locale
    is_path: bool = False


FLAG = ValueType((bool,), "true or false")
INTEGER = ValueType((int,), "a whole number")
NUMBER = ValueType((int, float), "a number")
NUMBERS = ValueType((str, list, int, float), "a number, or a list of them")
SIZE = ValueType((int, str), 'a size, such as "200MB"')
TEXT = ValueType((str,), "a quoted string")
TEXTS = ValueType((str, list), "a quoted string, or a list of them", is_repeatable=True)
PATH = replace(TEXT, is_path=True)
PATHS = replace(TEXTS, is_path=True)
SAMPLES = replace(PATHS)  # in Python, the samples themselves may stand in for the paths
WORDS = replace(TEXTS, takes_many=True)
NAMES = replace(WORDS, holds_names=True)
NAMES_OR_NONE = replace(NAMES, may_be_bare=True)
CUTS = replace(TEXTS, holds_names=True)
SETTINGS = ValueType((dict, list, str), "a table of names and values", is_repeatable=True, holds_names=True)
LISTS = replace(SETTINGS, description="a table of names and lists")  # each spelt NAME=A,B


@dataclass(frozen=True)
class Option:
    """One option's declaration, from which its flag, help and suite key are made."""

    value_type: ValueType
    metavar: str | None
    help: str
    choices: tuple[str, ...] | None
    aliases: tuple[str, ...]
    suite_type: ValueType | None  # None if a suite may not set it
    in_rerun: bool  # whether the command that repeats a run gives it
    name: str = ""
    default: Any = None
    section: str = ""

    @property
    def flag(self) -> str:
        return flag_name(self.name)


def flag_name(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


@dataclass(frozen=True)
class OptionGroup:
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
    form: ValueType,
    metavar: str | None,
    help: str,
    *,
    default: Any = None,
    choices: tuple[str, ...] | None = None,
    aliases: tuple[str, ...] = (),
    in_suites: ValueType | bool = True,
    in_rerun: bool = True,
) -> Any:
    """Declare a field of an OptionGroup. `in_suites` may give the type that the option has there instead."""
    suite_type = in_suites if isinstance(in_suites, ValueType) else form if in_suites else None
    declaration = Option(
        form, metavar, help, choices=choices, aliases=aliases, suite_type=suite_type, in_rerun=in_rerun
    )
    return field(default=default, metadata={"option": declaration})


def switch(help: str, *, in_suites: bool = True) -> Any:
    """Declare a field of an OptionGroup that is off unless its flag is given."""
    return option(FLAG, None, help, default=False, in_suites=in_suites)


def arguments_of_groups(groups: Iterable[OptionGroup]) -> list[str]:
    """Return the command-line words that repeat the options given in these groups."""
    return arguments_of_options(pair for group in groups for pair in group.given())


def arguments_of_options(given: Iterable[tuple[Option, Any]]) -> list[str]:
    """Return the command-line words that give these options these values."""
    return [word for option, value in given if option.in_rerun for word in _arguments(option, value)]


def path_argument(value: object) -> str:
    """Spell a path as a command-line word, or return IN_MEMORY for anything that is not a path."""
    if isinstance(value, os.PathLike) and to_utf8(value).startswith("-"):
        return os.path.join(".", to_utf8(value))  # or it would be read as a flag
    return to_utf8(value) if isinstance(value, str | os.PathLike) else IN_MEMORY


def path_arguments(value: object) -> list[str]:
    """Spell one path or a list of them. If any item is not a path, no command can give the list."""
    paths = list(map(path_argument, value if isinstance(value, list | tuple) else [value]))
    return [IN_MEMORY] if IN_MEMORY in paths else paths


def _arguments(option: Option, value: Any) -> Iterator[str]:
    """Yield the command-line words that give one option this value."""
    import numpy as np  # late, so that --help stays quick

    flag = option.flag
    if option.value_type is FLAG:
        yield from [flag] if value else []
    elif option.value_type is SAMPLES or isinstance(value, str | os.PathLike):
        yield from (word for path in path_arguments(value) for word in (flag, path))
    elif option.value_type is CUTS:
        for cut in value:
            yield from ("--cut", *([cut] if isinstance(cut, str) else map(str, cut)))
    elif option.value_type is NUMBERS:
        yield from (flag, ",".join(map(str, np.ravel(value).tolist())))
    elif isinstance(value, Mapping):
        for name, item in value.items():
            item = IN_MEMORY if callable(item) else item
            item = ",".join(item) if option.value_type is LISTS and not isinstance(item, str) else item
            yield from (flag, f"{name}={item if isinstance(item, str) else np.asarray(item).tolist()}")
    else:
        for item in value if isinstance(value, Collection) else [value]:
            is_spelled = isinstance(item, str | os.PathLike) or callable(item)
            yield from (flag, path_argument(item) if is_spelled else str(item))
