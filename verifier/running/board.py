"""Files for a real board: each part's inputs and expected outputs."""

from __future__ import annotations

from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
from onnx import TensorProto, numpy_helper

from partitioner.common.atomic import staged_folder, visible_entries
from partitioner.common.errors import SeamError
from partitioner.common.paths import from_utf8
from partitioner.inputs import arrays
from partitioner.inputs.files.folders import EXPORTED_INDEX, EXPORTED_SEED
from partitioner.metrics.precision import adapted
from partitioner.model.graph import Graph
from partitioner.model.tensors import TensorSpec, Values, array_dtype, dtype_name
from partitioner.parts.manifest import to_json
from partitioner.parts.part import Part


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
    value = adapted(ref[name], spec.dtype)
    if not isinstance(value, np.ndarray) or spec.dtype == TensorProto.STRING:
        arrays.write_pb(folder / f"{stem}.pb", name, value, spec)
        return {"name": name, "dtype": spec.type_name(), "shape": None, "files": [f"{stem}.pb"]}
    np.save(folder / f"{stem}.npy", value, allow_pickle=False)
    (folder / f"{stem}.bin").write_bytes(numpy_helper.from_array(value).raw_data)
    dtype = dtype_name(array_dtype(value))
    return {"name": name, "dtype": dtype, "shape": list(value.shape), "files": [f"{stem}.npy", f"{stem}.bin"]}
