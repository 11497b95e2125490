"""Files for a real board: exporting each part's inputs and expected outputs, and reading its recordings."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
from onnx import TensorProto, numpy_helper

from onnx_seam.chain.parts import Part
from onnx_seam.compare.boundaries import BoundaryEncodings, error_free_boundaries
from onnx_seam.compare.measurement import measure
from onnx_seam.compare.numerics import is_identical
from onnx_seam.compare.runs import Sample
from onnx_seam.compare.thresholds import SAME_RUN_DB
from onnx_seam.compare.tolerances import Limits
from onnx_seam.data import arrays
from onnx_seam.data.sample_folders import EXPORTED_INDEX, EXPORTED_SEED
from onnx_seam.graph.index import Graph
from onnx_seam.graph.tensors import (
    Array,
    TensorSpec,
    Value,
    Values,
    array_dtype,
    cast_if_compatible,
    dtype_name,
    dtype_of,
    is_float,
    raw_bytes,
)
from onnx_seam.util.atomic import staged_folder, visible_entries
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import Diagnostics, Kind, quoted
from onnx_seam.util.notation import format_shape, natural_key
from onnx_seam.util.paths import from_utf8
from onnx_seam.util.textfiles import Table, read_record, to_json

FORMAT = 1
_STEP = "_step_"
_BUNDLE = "outputs.npz"
_EXPORTED_FILE = re.compile(rf"(input|expected)_\d+\.(npy|bin|pb)|{EXPORTED_INDEX}|{EXPORTED_SEED}")
_EXPORT_AGAIN = "Export to a new folder, and record again."


class RecordingWarning(Kind):
    """What could not be used or checked in a folder of recordings."""

    UNRECOGNIZED = "not recognised as a recording, and left out: {files} in {folder}"
    NO_HASH = "the export holds no hash of {part}, so nothing shows that this is the part that was recorded"


def export_folder(target: Path) -> AbstractContextManager[Path]:
    """Give an empty folder that becomes `target` if all goes well."""
    return staged_folder(target, "", _require_empty)


def _require_empty(folder: Path) -> list[str]:
    if visible_entries(folder):
        raise SeamError(f"{folder} is not empty, and may hold recordings", "Export to a new folder.")
    return []


def _part_folder(sample: Path, part: Part) -> Path:
    """Return a part's folder within a sample's. No file name from a manifest can lead out of it."""
    return sample / from_utf8(
        part.file.replace("/", "_").replace("\\", "_").removesuffix(".onnx").lstrip(".")
    )


def export_sample(root: Path, source: Graph, parts: list[Part], sample: Sample, steps: int | None) -> None:
    """Write a sample's folder. In a loop each step has one, with the source's state among its inputs."""
    folder = root / f"sample_{sample.number}{'' if sample.step is None else f'{_STEP}{sample.step}'}"
    _export_inputs(folder, {"seed": sample.seed} | ({"steps": steps} if steps else {}), source, sample.feeds)
    for boundary in error_free_boundaries(parts, sample.ref, BoundaryEncodings(source, parts, sample.fetch)):
        _export_part(folder, *boundary)


def _export_inputs(sample: Path, record: dict[str, int], source: Graph, feeds: Values) -> None:
    """Start a sample's folder with the model's inputs, and a record of the seed and the loop."""
    sample.mkdir(exist_ok=True)
    (sample / EXPORTED_SEED).write_bytes(to_json({"format": FORMAT, **record}).encode())
    specs = source.all_inputs
    for position, name in enumerate(name for name in specs if name in feeds):
        arrays.write_pb(sample / f"input_{position}.pb", name, feeds[name], specs[name])


def _export_part(sample: Path, part: Part, inputs: Values, expected: Values) -> None:
    """Write a part's inputs and expected outputs for one sample.

    Files are numbered, as a tensor's name is not fit to be a path; tensors.json says which is which.
    """
    folder = _part_folder(sample, part)
    folder.mkdir(exist_ok=True)
    fed = part.inputs | {name: spec for name, spec in part.defaults.items() if name in inputs}
    sides = (("inputs", "input", fed, inputs), ("outputs", "expected", part.outputs, expected))
    listed = {
        key: [
            _export_tensor(folder, f"{stem}_{at}", name, values, spec)
            for at, (name, spec) in enumerate(specs.items())
        ]
        for key, stem, specs, values in sides
    }
    record = {"format": FORMAT, "part": part.file, **listed, "sha256": part.hashes}
    (folder / EXPORTED_INDEX).write_bytes(to_json(record).encode())


def _export_tensor(folder: Path, stem: str, name: str, values: Values, spec: TensorSpec) -> dict[str, object]:
    """Write one tensor as .npy and .bin, or else as .pb, and return its entry in tensors.json."""
    if name not in values:
        raise SeamError(
            f"cannot export {name!r}: the source has no such tensor", "Export parts that keep its names."
        )
    value = cast_if_compatible(values[name], spec.dtype)
    if not isinstance(value, np.ndarray) or spec.dtype == TensorProto.STRING:
        arrays.write_pb(folder / f"{stem}.pb", name, value, spec)
        return {"name": name, "dtype": spec.type_name(), "shape": None, "files": [f"{stem}.pb"]}
    np.save(folder / f"{stem}.npy", value, allow_pickle=False)
    (folder / f"{stem}.bin").write_bytes(numpy_helper.from_array(value).raw_data)
    dtype = dtype_name(array_dtype(value))
    return {"name": name, "dtype": dtype, "shape": list(value.shape), "files": [f"{stem}.npy", f"{stem}.bin"]}


def sample_folders(root: Path, steps: int | None) -> list[list[Path]]:
    """Return an export's sample_N folders, in order: each alone, or the first `steps` of each loop."""
    folders = sorted(filter(Path.is_dir, root.glob("sample_*")), key=lambda path: natural_key(path.name))
    if not folders:
        raise SeamError(f"{root} has no sample_N folders", "Write them with --export, and record into them.")
    if steps is None:
        return [[folder] for folder in folders]
    loops = [list(each) for _, each in itertools.groupby(folders, lambda path: path.name.partition(_STEP)[0])]
    for loop in loops:
        stem = loop[0].name.partition(_STEP)[0]
        # Only a stream's later loops may end early, where its chunks did.
        wanted = [f"{stem}{_STEP}{step}" for step in range(steps if loop is loops[0] else len(loop[:steps]))]
        if missing := [name for name in wanted if root / name not in loop]:
            raise SeamError(
                f"{root} has no folder {missing[0]}", "Copy the whole export back, or give fewer --steps."
            )
    return [loop[:steps] for loop in loops]


def exported_steps(root: Path) -> int | None:
    """Return the number of steps in an export of a loop."""
    return next(
        (_read_exported(path).integer("steps", 1) for path in root.glob(f"sample_*{_STEP}*/{EXPORTED_SEED}")),
        None,
    )


def exported_seed(sample: Path) -> int | None:
    """Return the seed that the source's random ops had when the sample was exported."""
    return _read_exported(sample / EXPORTED_SEED).integer("seed")


def _read_exported(path: Path) -> Table:
    """Read one of an export's JSON files, and upgrade an older export's to today's.

    The earliest exports have no seed.json, and no hashes in tensors.json. What they lack is None.
    """
    record = read_record(path, FORMAT) if path.exists() else {}
    return Table({"seed": None, "sha256": None} | record, str(path))


class Recordings:
    """Reads the outputs that a board recorded into one sample's folder.

    `diagnostics` gains whatever in it could not be used.
    """

    def __init__(self, sample: Path, parts: list[Part], diagnostics: Diagnostics) -> None:
        self._sample, self._diagnostics = sample, diagnostics
        self._warn_of_unrecognized(sample, {_part_folder(sample, part).name for part in parts})

    def read(self, part: Part, expected: Values) -> Values | None:
        """Return a part's recorded outputs, or None if it has no recording."""
        folder = _part_folder(self._sample, part)
        bundle = arrays.read_npz(folder / _BUNDLE) if (folder / _BUNDLE).exists() else {}
        recorded: Values = {}
        used = {_BUNDLE}
        for position, (name, spec) in enumerate(part.outputs.items()):
            copies = dict(_bundled_copies(bundle, position, name, spec))
            copies |= _file_copies(folder / f"output_{position}", spec, expected.get(name))
            used.update(copies)
            if copies:
                recorded[name] = _single_value(folder, name, copies)
        missing = [name for name in part.outputs if name not in recorded]
        if missing and (recorded or any(folder.glob("out*"))):
            raise SeamError(
                f"the recording in {folder} lacks {quoted(missing)}",
                "Save every output as output_N.npy or output_N.bin, "
                f"in the order of {EXPORTED_INDEX}, or all in {_BUNDLE}.",
            )
        self._warn_of_unrecognized(folder, used, [_in_bundle(key) for key in bundle])
        if recorded:
            self._require_current(folder, part, expected)
        return recorded or None

    def _warn_of_unrecognized(self, folder: Path, used: set[str], entries: list[str] | None = None) -> None:
        """Name the files, and the `entries` of a bundle, that were neither exported nor used."""
        names = [*(visible_entries(folder) if folder.is_dir() else ()), *(entries or ())]
        unrecognized = [
            n for n in names if n not in used and not _EXPORTED_FILE.fullmatch(n) and not n.startswith(".")
        ]
        if unrecognized:
            where = "a sample's folder" if folder == self._sample else folder.name
            self._diagnostics.warn(RecordingWarning.UNRECOGNIZED(files=quoted(unrecognized), folder=where))

    def _require_current(self, folder: Path, part: Part, expected: Values) -> None:
        """Refuse a recording if the part, the source or the inputs have changed since the export."""
        stored = _read_exported(folder / EXPORTED_INDEX).strings("sha256")
        if stored is None:
            self._diagnostics.warn(RecordingWarning.NO_HASH(part=part.file))
        elif stored != part.hashes:
            raise SeamError(f"{part.file} has changed since it was exported to {folder}", _EXPORT_AGAIN)
        for position, (name, spec) in enumerate(part.outputs.items()):
            file = folder / f"expected_{position}.npy"
            if file.exists() and is_float(dtype_of(expected.get(name))):
                exported = arrays.restore_dtype(arrays.read_npy(file), spec.dtype)
                current = cast_if_compatible(expected[name], spec.dtype)
                if measure(exported, current, Limits(min_sqnr=SAME_RUN_DB)).status == "fail":
                    raise SeamError(
                        f"{file} is not what the source now gives for {name!r}: "
                        "the source or the inputs have changed since the export",
                        f"Use that source, and leave out --inputs. Or: {_EXPORT_AGAIN}",
                    )


def _in_bundle(key: str) -> str:
    return f"{key} of {_BUNDLE}"


def _bundled_copies(
    bundle: dict[str, Array], position: int, name: str, spec: TensorSpec
) -> Iterator[tuple[str, Value]]:
    """Yield each recording of one output in outputs.npz, with where it is."""
    for key in (name, f"output_{position}", f"arr_{position}"):
        # A numbered key may also be the name of another output.
        if key in bundle and (key == name or name not in bundle):
            yield _in_bundle(key), arrays.restore_dtype(bundle[key], spec.dtype)


def _file_copies(stem: Path, spec: TensorSpec, expected: Value) -> Iterator[tuple[str, Value]]:
    """Yield each recording of one output that is a file of its own, with the file's name."""
    if (path := stem.with_suffix(".npy")).exists():
        yield path.name, arrays.restore_dtype(arrays.read_npy(path), spec.dtype)
    if (path := stem.with_suffix(".bin")).exists():
        yield path.name, _read_raw(path, spec.leaf, expected)
    if (path := stem.with_suffix(".pb")).exists():
        yield path.name, arrays.read_pb(path, spec)


def _single_value(folder: Path, name: str, copies: dict[str, Value]) -> Value:
    """Return an output's recorded value. All its copies must be the same."""
    (first, value), *others = copies.items()
    for other, copy in others:
        if not is_identical(cast_if_compatible(copy, dtype_of(value)), value):
            raise SeamError(
                f"{folder} has two recordings of {name!r} that disagree: {first} and {other}",
                "Delete the one that is out of date.",
            )
    return value


def _read_raw(path: Path, spec: TensorSpec, expected: Value) -> Array:
    """Read raw bytes with the dtype that the part declares, and the shape of the source's value."""
    shape = np.shape(expected)
    with arrays.reading(path):
        size, needed = path.stat().st_size, raw_bytes(spec.dtype, math.prod(shape))
        if size != needed:
            raise SeamError(
                f"{path} has {size} bytes, but {dtype_name(spec.dtype)}{format_shape(shape)} takes {needed}",
                "Record in that dtype, little-endian and without padding, or save an .npy file.",
            )
        return numpy_helper.to_array(
            TensorProto(data_type=spec.dtype, dims=shape, raw_data=path.read_bytes())
        )
