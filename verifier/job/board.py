"""Files for a real board: exporting each part's inputs and expected outputs, and reading its recordings."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
from onnx import TensorProto, numpy_helper

from onnx_seam.chain.manifest import to_json
from onnx_seam.chain.parts import Part
from onnx_seam.compare.measurement import measure
from onnx_seam.compare.numerics import is_identical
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
from onnx_seam.util.messages import quoted
from onnx_seam.util.notation import format_shape, natural_key
from onnx_seam.util.paths import from_utf8
from onnx_seam.util.textfiles import Table, read_record

_BUNDLE = "outputs.npz"
_EXPORTED = re.compile(rf"(input|expected)_\d+\.(npy|bin|pb)|{EXPORTED_INDEX}|{EXPORTED_SEED}")
_EXPORT_AGAIN = "Export to a new folder, and record again."


def export_folder(target: Path) -> AbstractContextManager[Path]:
    return staged_folder(target, "", _must_be_empty)


def _must_be_empty(folder: Path) -> list[str]:
    if visible_entries(folder):
        raise SeamError(f"{folder} is not empty, and may hold recordings", "Export to a new folder.")
    return []


def part_folder(sample: Path, part: Part) -> Path:
    return sample / from_utf8(
        part.file.replace("/", "_").replace("\\", "_").removesuffix(".onnx").lstrip(".")
    )


def export_inputs(root: Path, index: int, seed: int, source: Graph, feeds: Values) -> Path:
    """Start a sample's folder, and return it."""
    sample = root / f"sample_{index}"
    sample.mkdir(exist_ok=True)
    (sample / EXPORTED_SEED).write_bytes(to_json({"format": 1, "seed": seed}).encode())
    specs = source.inputs | source.defaults
    for position, name in enumerate(name for name in specs if name in feeds):
        arrays.write_pb(sample / f"input_{position}.pb", name, feeds[name], specs[name])
    return sample


def export_part(sample: Path, part: Part, inputs: Values, expected: Values) -> None:
    """Files are numbered, as a tensor's name is not fit to be a path; tensors.json says which is which."""
    folder = part_folder(sample, part)
    folder.mkdir(exist_ok=True)
    fed = part.inputs | {name: spec for name, spec in part.defaults.items() if name in inputs}
    sides = (("inputs", "input", fed, inputs), ("outputs", "expected", part.outputs, expected))
    listed = {
        key: [
            _export(folder, f"{stem}_{at}", name, values, spec)
            for at, (name, spec) in enumerate(specs.items())
        ]
        for key, stem, specs, values in sides
    }
    record = {"format": 1, "part": part.file, **listed, "sha256": part.hashes}
    (folder / EXPORTED_INDEX).write_bytes(to_json(record).encode())


def _export(folder: Path, stem: str, name: str, ref: Values, spec: TensorSpec) -> dict[str, object]:
    if name not in ref:
        raise SeamError(
            f"cannot export {name!r}: the source has no such tensor", "Export parts that keep its names."
        )
    value = cast_if_compatible(ref[name], spec.dtype)
    if not isinstance(value, np.ndarray) or spec.dtype == TensorProto.STRING:
        arrays.write_pb(folder / f"{stem}.pb", name, value, spec)
        return {"name": name, "dtype": spec.type_name(), "shape": None, "files": [f"{stem}.pb"]}
    np.save(folder / f"{stem}.npy", value, allow_pickle=False)
    (folder / f"{stem}.bin").write_bytes(numpy_helper.from_array(value).raw_data)
    dtype = dtype_name(array_dtype(value))
    return {"name": name, "dtype": dtype, "shape": list(value.shape), "files": [f"{stem}.npy", f"{stem}.bin"]}


def sample_folders(root: Path) -> list[Path]:
    folders = sorted(filter(Path.is_dir, root.glob("sample_*")), key=lambda path: natural_key(path.name))
    if not folders:
        raise SeamError(f"{root} has no sample_N folders", "Write them with --export, and record into them.")
    return folders


def exported_seed(sample: Path) -> int | None:
    """Return the seed that the source's random ops had when the sample was exported."""
    path = sample / EXPORTED_SEED
    return Table(read_record(path, 1), str(path)).integer("seed") if path.exists() else None


class Recordings:
    """One sample's folder. `warnings` gains whatever in it could not be used."""

    def __init__(self, sample: Path, parts: list[Part], warnings: list[str]) -> None:
        self._sample, self._warnings = sample, warnings
        self._warn_of_strays(sample, {part_folder(sample, part).name for part in parts})

    def read(self, part: Part, expected: Values) -> Values | None:
        """Return a part's recorded outputs, or None if it has no recording."""
        folder = part_folder(self._sample, part)
        bundle = arrays.read_npz(folder / _BUNDLE) if (folder / _BUNDLE).exists() else {}
        recorded: Values = {}
        used = {_BUNDLE}
        for position, (name, spec) in enumerate(part.outputs.items()):
            copies = dict(_copies(folder, bundle, position, name, spec, expected.get(name)))
            used.update(copies)
            if copies:
                recorded[name] = _agreed(folder, name, copies)
        missing = [name for name in part.outputs if name not in recorded]
        if missing and (recorded or any(folder.glob("out*"))):
            raise SeamError(
                f"the recording in {folder} lacks {quoted(missing)}",
                "Save every output as output_N.npy or output_N.bin, "
                f"in the order of {EXPORTED_INDEX}, or all in {_BUNDLE}.",
            )
        self._warn_of_strays(folder, used, [_in_bundle(key) for key in bundle])
        if recorded:
            self._require_current(folder, part, expected)
        return recorded or None

    def _warn_of_strays(self, folder: Path, used: set[str], entries: list[str] | None = None) -> None:
        names = [*(visible_entries(folder) if folder.is_dir() else ()), *(entries or ())]
        strays = [n for n in names if n not in used and not _EXPORTED.fullmatch(n) and not n.startswith(".")]
        if strays:
            where = "a sample's folder" if folder == self._sample else folder.name
            self._warnings.append(f"not recognised as a recording, and left out: {quoted(strays)} in {where}")

    def _require_current(self, folder: Path, part: Part, expected: Values) -> None:
        path = folder / EXPORTED_INDEX
        stored = Table(read_record(path, 1), str(path)).strings("sha256") if path.exists() else None
        if stored is None:
            self._warnings.append(
                f"the export holds no hash of {part.file}, "
                "so nothing shows that this is the part that was recorded"
            )
        elif stored != part.hashes:
            raise SeamError(f"{part.file} has changed since it was exported to {folder}", _EXPORT_AGAIN)
        for position, (name, spec) in enumerate(part.outputs.items()):
            file = folder / f"expected_{position}.npy"
            if file.exists() and is_float(dtype_of(expected.get(name))):
                then = arrays.restored(arrays.read_npy(file), spec.dtype)
                now = cast_if_compatible(expected[name], spec.dtype)
                if measure(then, now, Limits(min_sqnr=SAME_RUN_DB)).status == "fail":
                    raise SeamError(
                        f"{file} is not what the source now gives for {name!r}: "
                        "the source or the inputs have changed since the export",
                        f"Use that source, and leave out --inputs. Or: {_EXPORT_AGAIN}",
                    )


def _in_bundle(key: str) -> str:
    return f"{key} of {_BUNDLE}"


def _copies(
    folder: Path, bundle: dict[str, Array], position: int, name: str, spec: TensorSpec, expected: Value
) -> Iterator[tuple[str, Value]]:
    """Yield each recording of one output, with where it is."""
    stem = f"output_{position}"
    for key in (name, stem, f"arr_{position}"):
        # A numbered key may also be the name of another output.
        if key in bundle and (key == name or name not in bundle):
            yield _in_bundle(key), arrays.restored(bundle[key], spec.dtype)
    if (path := folder / f"{stem}.npy").exists():
        yield path.name, arrays.restored(arrays.read_npy(path), spec.dtype)
    if (path := folder / f"{stem}.bin").exists():
        yield path.name, _read_raw(path, spec.leaf, expected)
    if (path := folder / f"{stem}.pb").exists():
        yield path.name, arrays.read_pb(path, spec)


def _agreed(folder: Path, name: str, copies: dict[str, Value]) -> Value:
    (first, value), *others = copies.items()
    for other, copy in others:
        if not is_identical(cast_if_compatible(copy, dtype_of(value)), value):
            raise SeamError(
                f"{folder} has two recordings of {name!r} that disagree: {first} and {other}",
                "Delete the one that is out of date.",
            )
    return value


def _read_raw(path: Path, spec: TensorSpec, expected: Value) -> Array:
    """Raw bytes have the dtype that the part declares, and the shape of the source's value."""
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
