"""Files for a real board: each part's inputs and expected outputs, and the outputs recorded there."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
from onnx import TensorProto, numpy_helper

from partitioner.common.atomic import staged_folder, visible_entries
from partitioner.common.errors import SeamError, quoted
from partitioner.common.notation import format_shape, natural_key
from partitioner.common.paths import from_utf8
from partitioner.common.textfiles import Table, read_record
from partitioner.inputs import arrays
from partitioner.inputs.files.folders import EXPORTED_INDEX, EXPORTED_SEED
from partitioner.metrics.precision import adapted
from partitioner.model.graph import Graph
from partitioner.model.tensors import Array, TensorSpec, Value, Values, array_dtype, dtype_name, raw_bytes
from partitioner.parts.manifest import to_json
from partitioner.parts.part import Part


def export_folder(target: Path) -> AbstractContextManager[Path]:
    return staged_folder(target, "", _must_be_empty)


def _must_be_empty(folder: Path) -> list[str]:
    if visible_entries(folder):
        raise SeamError(f"{folder} is not empty, and may hold recordings", "Export to a new folder.")
    return []


def sample_folders(root: Path) -> list[Path]:
    folders = sorted(filter(Path.is_dir, root.glob("sample_*")), key=lambda path: natural_key(path.name))
    if not folders:
        raise SeamError(f"{root} has no sample_N folders", "Write them with --export, and record into them.")
    return folders


def exported_seed(sample: Path) -> int | None:
    """Return the seed that the source's random ops had when the sample was exported."""
    path = sample / EXPORTED_SEED
    return Table(read_record(path, 1), str(path)).integer("seed") if path.exists() else None


def _part_folder(sample: Path, part: Part) -> Path:
    return sample / from_utf8(
        part.file.replace("/", "_").replace("\\", "_").removesuffix(".onnx").lstrip(".")
    )


def export_sample(
    root: Path, index: int, seed: int, source: Graph, parts: list[Part], feeds: Values, ref: Values
) -> None:
    """Files are numbered, as a tensor's name is not fit to be a path; tensors.json says which is which."""
    sample = root / f"sample_{index}"
    sample.mkdir(exist_ok=True)
    (sample / EXPORTED_SEED).write_bytes(to_json({"format": 1, "seed": seed}).encode())
    specs = source.inputs | source.defaults
    for position, name in enumerate(name for name in specs if name in feeds):
        arrays.write_pb(sample / f"input_{position}.pb", name, feeds[name], specs[name])
    for part in parts:
        folder = _part_folder(sample, part)
        folder.mkdir(exist_ok=True)
        fed = part.inputs | {name: spec for name, spec in part.defaults.items() if name in ref}
        listed = {
            key: [
                _export(folder, f"{stem}_{at}", name, ref, spec)
                for at, (name, spec) in enumerate(side.items())
            ]
            for key, stem, side in (("inputs", "input", fed), ("outputs", "expected", part.outputs))
        }
        (folder / EXPORTED_INDEX).write_bytes(to_json({"format": 1, "part": part.file, **listed}).encode())


def _export(folder: Path, stem: str, name: str, ref: Values, spec: TensorSpec) -> dict[str, object]:
    if name not in ref:
        raise SeamError(
            f"cannot export {name!r}: the source has no such tensor", "Export parts that keep its names."
        )
    value = adapted(ref[name], spec.dtype)
    if not isinstance(value, np.ndarray) or spec.dtype == TensorProto.STRING:
        arrays.write_pb(folder / f"{stem}.pb", name, value, spec)
        return {"name": name, "dtype": spec.type_name(), "shape": None, "files": [f"{stem}.pb"]}
    np.save(folder / f"{stem}.npy", value, allow_pickle=False)
    (folder / f"{stem}.bin").write_bytes(numpy_helper.from_array(value).raw_data)
    dtype = dtype_name(array_dtype(value))
    return {"name": name, "dtype": dtype, "shape": list(value.shape), "files": [f"{stem}.npy", f"{stem}.bin"]}


def read_recording(sample: Path, part: Part, ref: Values) -> Values | None:
    """Return a part's recorded outputs, or None if it has no recording."""
    folder = _part_folder(sample, part)
    bundle = arrays.read_npz(folder / "outputs.npz") if (folder / "outputs.npz").exists() else None
    recorded: Values = {}
    for position, (name, spec) in enumerate(part.outputs.items()):
        stem = f"output_{position}"
        key = next((key for key in (name, stem, f"arr_{position}") if key in (bundle or ())), None)
        if bundle and key is not None:
            recorded[name] = arrays.restored(bundle[key], spec.dtype)
        elif (folder / f"{stem}.npy").exists():
            recorded[name] = arrays.restored(arrays.read_npy(folder / f"{stem}.npy"), spec.dtype)
        elif (folder / f"{stem}.bin").exists():
            recorded[name] = _read_raw(folder / f"{stem}.bin", spec.leaf, ref.get(name))
        elif (folder / f"{stem}.pb").exists():
            recorded[name] = arrays.read_pb(folder / f"{stem}.pb", spec)
    missing = [name for name in part.outputs if name not in recorded]
    if missing and (recorded or any(folder.glob("out*"))):
        raise SeamError(
            f"the recording in {folder} lacks {quoted(missing)}",
            "Save every output as output_N.npy or output_N.bin, "
            f"in the order of {EXPORTED_INDEX}, or all in outputs.npz.",
        )
    return recorded or None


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
