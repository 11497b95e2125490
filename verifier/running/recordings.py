"""Read what a board recorded into an export, and refuse what cannot vouch for the part as it is now."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from onnx import TensorProto, numpy_helper

from partitioner.common.atomic import visible_entries
from partitioner.common.errors import SeamError, quoted
from partitioner.common.notation import format_shape, natural_key
from partitioner.common.textfiles import Table, read_record
from partitioner.inputs import arrays
from partitioner.inputs.files.folders import EXPORTED_INDEX, EXPORTED_SEED
from partitioner.metrics.closeness import is_identical
from partitioner.metrics.limits import Limits
from partitioner.metrics.measuring import measure
from partitioner.metrics.precision import adapted, dtype_of
from partitioner.model.tensors import Array, TensorSpec, Value, Values, dtype_name, is_float, raw_bytes
from partitioner.parts.part import Part
from verifier.running.board import part_folder

_BUNDLE = "outputs.npz"
_EXPORTED = re.compile(rf"(input|expected)_\d+\.(npy|bin|pb)|{EXPORTED_INDEX}|{EXPORTED_SEED}")
_EXPORT_AGAIN = "Export to a new folder, and record again."
_SAME_RUN_SQNR = 20  # the source, run again on another processor, is at least this near its exported values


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
                now = adapted(expected[name], spec.dtype)
                if measure(then, now, Limits(min_sqnr=_SAME_RUN_SQNR)).status == "fail":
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
        if not is_identical(adapted(copy, dtype_of(value)), value):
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
