"""Write parts, check that each loads, and describe them in a manifest: all of that, or nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from partitioner import __version__
from partitioner.common.atomic import staged_folder, visible_entries
from partitioner.common.errors import SeamError
from partitioner.common.progress import tracked
from partitioner.model import protos
from partitioner.model.graph import Graph, weights_of
from partitioner.model.storage.reading import load_model
from partitioner.model.storage.stored import Model
from partitioner.model.tensors import TensorSpec, least_bytes
from partitioner.options.splitting import FolderOptions
from partitioner.parts import manifest
from partitioner.parts.checking import LoadCheck
from partitioner.parts.part import Part
from partitioner.shapes.typed import TypedGraph

_WRITERS = 2


class Written(NamedTuple):
    part: Part
    size: int
    hashes: Mapping[str, str | None]  # by file
    warnings: list[str]


def parts_folder(
    target: Path, source: Model, options: FolderOptions
) -> contextlib.AbstractContextManager[Path | None]:
    """Give an empty folder that becomes `target` if all goes well, or none in a dry run."""
    if options.dry_run:
        return contextlib.nullcontext()
    return staged_folder(target, manifest.FILE_NAME, partial(_earlier_parts, source, options.force))


def _earlier_parts(source: Model, force: bool, folder: Path) -> list[str]:
    """Name what may be deleted from an existing output folder."""
    entries = visible_entries(folder)
    if not entries:
        return []
    try:
        earlier = manifest.read_manifest(folder)
    except SeamError as error:
        cause = f"{folder} is not empty, and is not a parts folder"
        if manifest.FILE_NAME in entries:
            cause += f" that can be replaced ({error.cause})"
        raise SeamError(
            cause, "Choose another folder with -o. Even --force replaces only an earlier parts folder."
        ) from error
    if not force:
        raise SeamError(
            f"{folder} already holds parts", "Add --force to replace them, or choose another with -o."
        )
    listed = {manifest.FILE_NAME}
    for part in earlier.parts:
        listed.update([part.file, *(data.file for data in part.data)])
    ours = [name for name in entries if name in listed and not (folder / name).is_dir()]
    if any(source.is_stored_in(folder / name) for name in ours):
        raise SeamError(f"replacing {folder} would delete the source model", "Choose another folder with -o.")
    return ours


def write_parts(parts: list[Part], folder: Path | None, source: TypedGraph) -> list[Written]:
    """Write and check each part. With no folder, only check them."""

    def write(part: Part) -> Written:
        layout = part.layout()
        return Written(part, layout.size, layout.write(folder) if folder else dict.fromkeys(layout.files), [])

    # Copying and hashing release the interpreter, so they overlap with each other and with the checks.
    pool = ThreadPoolExecutor(_WRITERS)
    try:
        results, check = [], LoadCheck(source)
        for job in tracked([pool.submit(write, part) for part in parts], "Writing parts", len(parts)):
            written = job.result()
            model = load_model(folder / written.part.file) if folder else written.part.model
            results.append(written._replace(warnings=check.warnings(model)))
        return results
    finally:
        pool.shutdown(cancel_futures=True)


def describe(
    source: Graph,
    written: list[Written],
    inputs: Mapping[str, TensorSpec],
    outputs: Mapping[str, TensorSpec],
    hash_of: Callable[[Path], str | None],
) -> manifest.Manifest:
    """Fill in all of a manifest that does not depend on the strategy."""
    model = source.model
    data = [manifest.DataFile(name, hash_of(path)) for name, path in model.data_files.items()]
    held: set[str] = set()
    return manifest.Manifest(
        producer=f"onnx-seam {__version__}",
        source=manifest.Source(model.name, hash_of(model.path), data),
        strategy="",
        inputs=_tensors(inputs),
        outputs=_tensors(outputs),
        parts=[_entry(each, source, held) for each in written],
        warnings=[warning for each in written for warning in each.warnings],
    )


def _entry(written: Written, source: Graph, held: set[str]) -> manifest.PartEntry:
    """`held` names the weights of earlier parts, and gains this one's."""
    part, weights = written.part, _weight_sizes(written.part.model)
    duplicated = sum(size for name, size in weights.items() if name in held)
    held.update(weights)
    return manifest.PartEntry(
        file=part.file,
        device=part.device,
        sha256=written.hashes[part.file],
        data=[
            manifest.DataFile(name, digest) for name, digest in written.hashes.items() if name != part.file
        ],
        nodes=len(part.model.proto.graph.node),
        bytes=written.size,
        weight_bytes=sum(weights.values()),
        duplicated_bytes=duplicated,
        crossing_bytes=sum(
            least_bytes(spec) for name, spec in part.inputs.items() if name not in source.inputs
        ),
        inputs=_tensors(part.inputs),
        outputs=_tensors(part.outputs),
        optimization=part.optimization,
    )


def _tensors(specs: Mapping[str, TensorSpec]) -> list[manifest.Tensor]:
    return [
        manifest.Tensor(name, spec.type_name(), None if spec.leaf.shape is None else list(spec.leaf.shape))
        for name, spec in specs.items()
    ]


def _weight_sizes(model: Model) -> dict[str, int]:
    graph = model.proto.graph
    sizes = {name: protos.weight_bytes(weight) for name, weight in weights_of(graph).items()}
    sizes.update(
        (node.output[0], protos.held_bytes(node)) for node in graph.node if node.attribute and node.output
    )
    return sizes
