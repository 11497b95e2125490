"""Find every sample under a folder, and group files into samples by their names.

What is skipped is recorded for a warning, unless it is known to be no sample.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path

from onnx_seam.data import arrays
from onnx_seam.data.adapter import Adjustment, InputAdapter, LazySample
from onnx_seam.data.sample_files import (
    FORMATS_REMEDY,
    SampleFormat,
    ValueFormat,
    format_of,
    sample_from_files,
    samples_in_file,
)
from onnx_seam.graph.tensors import Values
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import quoted
from onnx_seam.util.notation import natural_key
from onnx_seam.util.paths import is_junk, to_utf8

# By these, a sample that `verify --export` wrote is known. The rest of its folder is for the parts.
EXPORTED_SEED = "seed.json"
EXPORTED_INDEX = "tensors.json"
_TEST_INPUT = re.compile(r"input_\d+\.pb")
_TEST_OUTPUT = re.compile(r"output_\d+\.\w+")
_MODEL = re.compile(r".*\.onnx([._]data)?")
Group = dict[str, Path]  # the files of one sample, by input


def samples_in_folder(root: Path, adapter: InputAdapter) -> list[LazySample]:
    """Return the samples in the natural order of their paths."""
    skipped: list[Path] = []
    folders, names = list(_walk(root, (), skipped)), _InputNameMatcher(adapter.specs)
    sample_files = _sample_files([path for files in folders for path in files], names, adapter)
    found: list[tuple[Path, LazySample]] = []
    for files in folders:
        skipped += [path for path in files if path not in sample_files]
        found += _samples_of_files([path for path in files if path in sample_files], names, adapter, skipped)
    if skipped and not found:
        return _read_unrecognized(root, skipped, adapter)
    adapter.skipped += skipped
    found.sort(key=lambda item: list(map(natural_key, item[0].relative_to(root).with_suffix("").parts)))
    return [sample for _, sample in found]


def _walk(folder: Path, ancestors: tuple[Path, ...], skipped: list[Path]) -> Iterator[list[Path]]:
    """Yield the files of each folder, following links.

    `skipped` gains hidden files, empty folders and links that lead back up.
    """
    with arrays.reading(folder):
        entries = sorted(folder.iterdir(), key=lambda path: natural_key(path.name))
        entries = [path for path in entries if not is_junk(path.name)]
        real = folder.resolve()
        if real in ancestors or (ancestors and not entries):
            skipped.append(folder)
            return
        files: list[Path] = []
        subfolders: list[Path] = []
        for path in _without_test_outputs(entries):
            if path.name.startswith("."):
                skipped.append(path)
            elif path.is_dir():
                subfolders.append(path)
            elif path.exists():
                (files if path.is_file() else skipped).append(path)
            else:
                raise SeamError(
                    f"{path} is a link to {path.readlink()}, which does not exist", "Mend or remove it."
                )
    yield files
    for subfolder in subfolders:
        yield from _walk(subfolder, (*ancestors, real), skipped)


def _without_test_outputs(entries: list[Path]) -> list[Path]:
    """Leave out what belongs beside ONNX's test data: its expected outputs, its model, an export's parts."""
    test_inputs = [path for path in entries if _TEST_INPUT.fullmatch(path.name)]
    if test_inputs:
        if any(path.name == EXPORTED_SEED or (path / EXPORTED_INDEX).exists() for path in entries):
            return test_inputs
        entries = [path for path in entries if not _TEST_OUTPUT.fullmatch(path.name)]
    return [path for path in entries if not _MODEL.fullmatch(path.name) or path.is_dir()]


def _sample_files(files: list[Path], names: _InputNameMatcher, adapter: InputAdapter) -> set[Path]:
    """Return the files that hold samples.

    Once one .bin file is a sample, another of the wrong length is a mistake, and is not skipped.
    """
    samples, suffixes = set(), set()
    for path in files:
        file_format = format_of(path)
        if file_format is None or path.suffix in suffixes:
            continue
        if _TEST_INPUT.fullmatch(path.name):
            samples.add(path)
        elif isinstance(file_format, SampleFormat):
            samples.update([path] if file_format.is_sample(path, adapter) else [])
        elif names.split(path) or file_format.is_sample(path, adapter):
            suffixes.add(path.suffix)
    return samples.union(path for path in files if path.suffix in suffixes)


def _samples_of_files(
    files: list[Path], names: _InputNameMatcher, adapter: InputAdapter, skipped: list[Path]
) -> Iterator[tuple[Path, LazySample]]:
    """Yield the samples in one folder, each with its first file."""
    test_data = [path for path in files if _TEST_INPUT.fullmatch(path.name)]
    is_too_many_for_one_sample = adapter.only_input is not None and len(test_data) > len(adapter.specs)
    if test_data and not is_too_many_for_one_sample:
        yield test_data[0], LazySample(str(test_data[0].parent), partial(_read_test_data, test_data, adapter))
        files = [path for path in files if not _TEST_INPUT.fullmatch(path.name)]
    groups, left_over = _group_files(
        [path for path in files if isinstance(format_of(path), ValueFormat)], names, adapter
    )
    skipped += left_over
    for group in groups:
        yield next(iter(group.values())), sample_from_files(group, adapter)
    for path in files:
        if isinstance(format_of(path), SampleFormat):
            yield from ((path, sample) for sample in samples_in_file(path, adapter))


def _read_test_data(paths: list[Path], adapter: InputAdapter) -> Values:
    """Read ONNX's input_N.pb files as one sample: by the names inside them, or else in order."""
    specs = adapter.specs
    if not len(adapter.required) <= len(paths) <= len(specs):
        raise SeamError(
            f"{paths[0].parent} has {len(paths)} input files, but the model needs {quoted(adapter.required)}",
            "Give one input_N.pb for each input, in order.",
        )
    names = [arrays.name_in_pb(path) for path in paths]
    if len(set(names) & specs.keys()) < len(names):
        names = list(dict.fromkeys([*adapter.positional_inputs(len(paths)), *specs]))
    return {name: arrays.read_pb(path, specs[name]) for name, path in zip(names, paths, strict=False)}


def _read_unrecognized(root: Path, skipped: list[Path], adapter: InputAdapter) -> list[LazySample]:
    """Read the files that did not look like samples, in a folder that has no others.

    They must have been meant as samples, and reading them says what is wrong.
    """
    unrecognized = [
        path for path in skipped if format_of(path) and path.is_file() and not path.name.startswith(".")
    ]
    read = {path: samples_in_file(path, adapter) for path in unrecognized}
    if not any(read.values()):
        raise SeamError(f"{root} holds no sample, only {quoted(map(to_utf8, skipped))}", FORMATS_REMEDY)
    adapter.skipped += [path for path in skipped if not read.get(path)]
    return [sample for samples in read.values() for sample in samples]


class _InputNameMatcher:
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
                if not _is_one_word(before[-1:], text[0]) and not _is_one_word(text[-1], after[:1]):
                    return self._inputs[text], f"{before}*{after}"
                start = stem.find(text, start + 1)
        return None


def _is_one_word(left: str, right: str) -> bool:
    """Tell whether two neighbouring characters are both letters or both digits."""
    return (left.isalpha() and right.isalpha()) or (left.isdigit() and right.isdigit())


def _group_files(
    files: list[Path], names: _InputNameMatcher, adapter: InputAdapter
) -> tuple[list[Group], list[Path]]:
    """Return the samples that the files of one folder make, and the files that are left over."""
    by_pattern: dict[str, list[tuple[str, Path]]] = {}
    unnamed = []
    for path in files:
        if found := names.split(path):
            by_pattern.setdefault(found[1], []).append((found[0], path))
        else:
            unnamed.append(path)
    if not by_pattern and (positional := _group_by_position(unnamed, adapter)):
        return [positional], []
    groups = []
    for pattern, named in by_pattern.items():
        if pattern != "*" and not any(name in adapter.required for name, _ in named):
            unnamed += [path for _, path in named]  # the name of an optional input is there by chance
        else:
            groups += _split_by_suffix(named)
    has_names = bool(groups)
    if adapter.only_input is not None:
        groups, unnamed = [*groups, *({adapter.only_input: path} for path in unnamed)], []
    if len(groups) > 1 and has_names:
        for group in groups:
            adapter.note(
                Adjustment.GROUPED, f"({quoted((to_utf8(path.name) for path in group.values()), 3)})"
            )
    return groups, unnamed


def _group_by_position(files: list[Path], adapter: InputAdapter) -> Group | None:
    """Take input_0.npy and input_1.npy as the two inputs of a model."""
    matches = [re.fullmatch(r"(?:input|arr)_?(\d+)", path.stem) for path in files]
    numbers = [int(match[1]) if match else None for match in matches]
    names = adapter.positional_inputs(len(files))
    if len(files) < 2 or numbers != list(range(len(names))):
        return None
    group = dict(zip(names, files, strict=True))
    for name, path in group.items():
        adapter.note(Adjustment.POSITIONAL, f"{path.name} as {name!r}")
    return group


def _split_by_suffix(named: list[tuple[str, Path]]) -> list[Group]:
    """Group files of one pattern: x.npy and mask.bin are one sample, but x.npy and x.bin are two."""
    if len(dict(named)) == len(named):
        return [dict(named)]
    groups: dict[str, Group] = {}
    for name, path in named:
        other = groups.setdefault(path.suffix, {}).setdefault(name, path)
        if other != path:
            raise SeamError(f"{other} and {path.name} both give the input {name!r}", "Remove one of them.")
    return list(groups.values())
