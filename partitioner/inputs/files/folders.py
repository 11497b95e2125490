"""Find every sample under a folder. What is passed over is recorded, unless it is known to be no sample."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from partitioner.common.errors import SeamError, quoted
from partitioner.common.notation import natural_key
from partitioner.common.paths import is_junk, to_utf8
from partitioner.inputs import arrays
from partitioner.inputs.files.grouping import FileNames, grouped
from partitioner.inputs.files.kinds import FORMS, OneValue, WholeSamples, kind_of, loader_of, loaders_in_file
from partitioner.inputs.intake import Intake, Loader
from partitioner.model.tensors import Values

# By these, a sample that `verify --export` wrote is known. The rest of its folder is for the parts.
EXPORTED_SEED = "seed.json"
EXPORTED_INDEX = "tensors.json"

_TEST_INPUT = re.compile(r"input_\d+\.pb")
_TEST_OUTPUT = re.compile(r"output_\d+\.\w+")
_MODEL = re.compile(r".*\.onnx([._]data)?")


def loaders_in_folder(root: Path, intake: Intake) -> list[Loader]:
    """Return the samples in the natural order of their paths."""
    skipped: list[Path] = []
    folders, names = list(_walk(root, (), skipped)), FileNames(intake.specs)
    samples = _sample_files([path for files in folders for path in files], names, intake)
    found: list[tuple[Path, Loader]] = []
    for files in folders:
        skipped += [path for path in files if path not in samples]
        found += _loaders([path for path in files if path in samples], names, intake, skipped)
    if skipped and not found:
        return _last_resort(root, skipped, intake)
    intake.skipped += skipped
    found.sort(key=lambda item: list(map(natural_key, item[0].relative_to(root).with_suffix("").parts)))
    return [loader for _, loader in found]


def _walk(folder: Path, ancestors: tuple[Path, ...], skipped: list[Path]) -> Iterator[list[Path]]:
    """Yield the files of each folder, following links."""
    with arrays.reading(folder):
        entries = sorted(folder.iterdir(), key=lambda path: natural_key(path.name))
        entries = [path for path in entries if not is_junk(path.name)]
        real = folder.resolve()
        if real in ancestors or (ancestors and not entries):
            skipped.append(folder)
            return
        files: list[Path] = []
        subfolders: list[Path] = []
        for path in _without_companions(entries):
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


def _without_companions(entries: list[Path]) -> list[Path]:
    """Leave out what belongs beside ONNX's test data: its expected outputs, its model, an export's parts."""
    test_inputs = [path for path in entries if _TEST_INPUT.fullmatch(path.name)]
    if test_inputs:
        if any(path.name == EXPORTED_SEED or (path / EXPORTED_INDEX).exists() for path in entries):
            return test_inputs
        entries = [path for path in entries if not _TEST_OUTPUT.fullmatch(path.name)]
    return [path for path in entries if not _MODEL.fullmatch(path.name) or path.is_dir()]


def _sample_files(files: list[Path], names: FileNames, intake: Intake) -> set[Path]:
    """Once one .bin file is a sample, another of the wrong length is a mistake, and not a bystander."""
    samples, suffixes = set(), set()
    for path in files:
        kind = kind_of(path)
        if kind is None or path.suffix in suffixes:
            continue
        if _TEST_INPUT.fullmatch(path.name):
            samples.add(path)
        elif isinstance(kind, WholeSamples):
            samples.update([path] if kind.looks_right(path, intake) else [])
        elif names.split(path) or kind.looks_right(path, intake):
            suffixes.add(path.suffix)
    return samples.union(path for path in files if path.suffix in suffixes)


def _loaders(
    files: list[Path], names: FileNames, intake: Intake, skipped: list[Path]
) -> Iterator[tuple[Path, Loader]]:
    """Yield the samples in one folder, each with its first file."""
    test_data = [path for path in files if _TEST_INPUT.fullmatch(path.name)]
    is_too_many_for_one_sample = intake.only_input is not None and len(test_data) > len(intake.specs)
    if test_data and not is_too_many_for_one_sample:
        yield test_data[0], Loader(str(test_data[0].parent), partial(_read_test_data, test_data, intake))
        files = [path for path in files if not _TEST_INPUT.fullmatch(path.name)]
    groups, left_over = grouped(
        [path for path in files if isinstance(kind_of(path), OneValue)], names, intake
    )
    skipped += left_over
    for group in groups:
        yield next(iter(group.values())), loader_of(group, intake)
    for path in files:
        if isinstance(kind_of(path), WholeSamples):
            yield from ((path, loader) for loader in loaders_in_file(path, intake))


def _read_test_data(paths: list[Path], intake: Intake) -> Values:
    specs = intake.specs
    if not len(intake.required) <= len(paths) <= len(specs):
        raise SeamError(
            f"{paths[0].parent} has {len(paths)} input files, but the model needs {quoted(intake.required)}",
            "Give one input_N.pb for each input, in order.",
        )
    names = [arrays.name_in_pb(path) for path in paths]
    if len(set(names) & specs.keys()) < len(names):
        names = list(dict.fromkeys([*intake.in_order(len(paths)), *specs]))
    return {name: arrays.read_pb(path, specs[name]) for name, path in zip(names, paths, strict=False)}


def _last_resort(root: Path, skipped: list[Path], intake: Intake) -> list[Loader]:
    """With nothing else there, doubtful files were meant as samples. Reading them says what is wrong."""
    doubtful = [
        path for path in skipped if kind_of(path) and path.is_file() and not path.name.startswith(".")
    ]
    read = {path: loaders_in_file(path, intake) for path in doubtful}
    if not any(read.values()):
        raise SeamError(f"{root} holds no sample, only {quoted(map(to_utf8, skipped))}", FORMS)
    intake.skipped += [path for path in skipped if not read.get(path)]
    return [loader for loaders in read.values() for loader in loaders]
