"""Work out, from their names, which files of one value each make a sample together."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from partitioner.common.errors import SeamError, quoted
from partitioner.common.paths import to_utf8
from partitioner.inputs.intake import Intake, Taken

Group = dict[str, Path]  # by input


class FileNames:
    """Finds an input's name in a file's: `mask` in mask.npy, mask_07.npy, mask7.npy or 7-mask.npy."""

    def __init__(self, inputs: Collection[str]) -> None:
        # A file cannot be named `a/b:0`, so people write `a_b_0`.
        safe = {name: re.sub(r'[\\/:*?"<>|]', "_", name) for name in inputs}
        uses = Counter(safe.values())
        self._inputs = {text: name for name, text in safe.items() if uses[text] == 1}
        self._inputs |= {name: name for name in inputs}
        self._longest_first = sorted(filter(None, self._inputs), key=len, reverse=True)

    def split(self, path: Path) -> tuple[str, str] | None:
        """Return the input, and the file's stem with a * in its place. A sample's files share that."""
        stem = to_utf8(path.stem)
        for text in self._longest_first:
            start = stem.find(text)
            while start >= 0:
                before, after = stem[:start], stem[start + len(text) :]
                if not _run_together(before[-1:], text[0]) and not _run_together(text[-1], after[:1]):
                    return self._inputs[text], f"{before}*{after}"
                start = stem.find(text, start + 1)
        return None


def _run_together(left: str, right: str) -> bool:
    return (left.isalpha() and right.isalpha()) or (left.isdigit() and right.isdigit())


def grouped(files: list[Path], names: FileNames, intake: Intake) -> tuple[list[Group], list[Path]]:
    """Return the samples that the files of one folder make, and the files that are left over."""
    by_pattern: dict[str, list[tuple[str, Path]]] = {}
    unnamed = []
    for path in files:
        if found := names.split(path):
            by_pattern.setdefault(found[1], []).append((found[0], path))
        else:
            unnamed.append(path)
    if not by_pattern and (positional := _by_position(unnamed, intake)):
        return [positional], []
    groups = []
    for pattern, named in by_pattern.items():
        if pattern != "*" and not any(name in intake.required for name, _ in named):
            unnamed += [path for _, path in named]  # the name of an optional input is there by chance
        else:
            groups += _apart_by_suffix(named)
    has_names = bool(groups)
    if intake.only_input is not None:
        groups, unnamed = [*groups, *({intake.only_input: path} for path in unnamed)], []
    if len(groups) > 1 and has_names:
        for group in groups:
            intake.note(Taken.GROUPED, f"({quoted((to_utf8(path.name) for path in group.values()), 3)})")
    return groups, unnamed


def _by_position(files: list[Path], intake: Intake) -> Group | None:
    """Take input_0.npy and input_1.npy as the two inputs of a model."""
    matches = [re.fullmatch(r"(?:input|arr)_?(\d+)", path.stem) for path in files]
    numbers = [int(match[1]) if match else None for match in matches]
    names = intake.in_order(len(files))
    if len(files) < 2 or numbers != list(range(len(names))):
        return None
    group = dict(zip(names, files, strict=True))
    for name, path in group.items():
        intake.note(Taken.POSITIONAL, f"{path.name} as {name!r}")
    return group


def _apart_by_suffix(named: list[tuple[str, Path]]) -> list[Group]:
    """x.npy and mask.bin are one sample, but x.npy and x.bin are two."""
    if len(dict(named)) == len(named):
        return [dict(named)]
    groups: dict[str, Group] = {}
    for name, path in named:
        other = groups.setdefault(path.suffix, {}).setdefault(name, path)
        if other != path:
            raise SeamError(f"{other} and {path.name} both give the input {name!r}", "Remove one of them.")
    return list(groups.values())
