"""Write parts, check that each loads, and describe them in a manifest: all of that, or nothing."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from partitioner import __version__
from partitioner.common.atomic import staged_folder, visible_entries
from partitioner.common.errors import SeamError
from partitioner.common.notation import format_size
from partitioner.common.progress import tracked
from partitioner.model import protos
from partitioner.model.graph import Graph, weights_of
from partitioner.model.storage.reading import load_model
from partitioner.model.storage.sharing import lay_out_shared
from partitioner.model.storage.stored import Model, is_on_disk
from partitioner.model.storage.writing import Layout, data_name
from partitioner.model.tensors import TensorSpec, least_bytes, stored_bytes
from partitioner.options.splitting import INSIDE, SHARED, FolderOptions
from partitioner.parts import manifest
from partitioner.parts.checking import LoadCheck
from partitioner.parts.part import Part
from partitioner.shapes.typed import TypedGraph

_THREADS = 2
_Files = tuple[dict[str, int], dict[str, str]]  # the sizes of those that a part reads, and the new hashes


class Written(NamedTuple):
    part: Part
    sizes: Mapping[str, int]  # of each file that it reads, its own first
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
    if any(Path(word).name == manifest.LIMITS_FILE_NAME for word in earlier.verify_flags):
        listed.add(manifest.LIMITS_FILE_NAME)
    for part in earlier.parts:
        listed.update([part.file, *(data.file for data in part.data)])
    ours = [name for name in entries if name in listed and not (folder / name).is_dir()]
    if any(source.is_stored_in(folder / name) for name in ours):
        raise SeamError(f"replacing {folder} would delete the source model", "Choose another folder with -o.")
    return ours


def write_parts(parts: list[Part], folder: Path | None, source: TypedGraph) -> list[Written]:
    """Write and check each part. With no folder, only check them."""
    is_shared = any(part.weights == SHARED for part in parts)
    shared = lay_out_shared({part.file: part.model for part in parts}) if is_shared else []
    # A file is written with the first part that reads it.
    writer = {
        file: position for position, layout in reversed(list(enumerate(shared))) for file in layout.files
    }

    def write(position: int) -> _Files:
        layout = shared[position] if shared else _own_layout(parts[position])
        others = {file for file in layout.files if writer.get(file, position) != position}
        return layout.sizes, layout.write(folder, others) if folder else {}

    def checked(part: Part, needed: list[Future[_Files]]) -> list[str]:
        for job in needed:
            job.result()
        return check.warnings(load_model(folder / part.file) if folder else part.model)

    # Copying, hashing and most of loading release the interpreter, so they all overlap.
    writers = ThreadPoolExecutor(_THREADS)
    checkers = ThreadPoolExecutor(1 if source.choice.custom_ops else _THREADS)  # those may not expect threads
    try:
        writes = [writers.submit(write, position) for position in range(len(parts))]
        check = LoadCheck(source)
        checks = [
            checkers.submit(checked, part, writes[: at + 1] if shared else [writes[at]])
            for at, part in enumerate(parts)
        ]
        results, hashes = [], dict[str, str]()
        for at, part in enumerate(tracked(parts, "Writing parts", len(parts))):
            sizes, new_hashes = writes[at].result()
            hashes |= new_hashes
            results.append(
                Written(part, sizes, {file: hashes.get(file) for file in sizes}, checks[at].result())
            )
        return results
    finally:
        for pool in (writers, checkers):
            pool.shutdown(wait=False, cancel_futures=True)
        for pool in (writers, checkers):
            pool.shutdown()


def _own_layout(part: Part) -> Layout:
    layout = part.layout()
    if part.weights == INSIDE and data_name(part.file) in layout.files:
        raise SeamError(
            f"{part.file} is {format_size(layout.size)}, and an .onnx file cannot hold more than 2 GiB",
            "Add --max-size 2GB, or use --weights beside.",
        )
    return layout


def describe(
    source: Graph,
    written: list[Written],
    inputs: Mapping[str, TensorSpec],
    outputs: Mapping[str, TensorSpec],
    hash_of: Callable[[Path], str | None],
) -> manifest.Manifest:
    """Fill in all of a manifest that does not depend on the strategy."""
    model = source.model
    data = [manifest.DataFile(name, hash_of(path)) for name, path in model.named_files.items()]
    held: set[str] = set()
    files = {file: size for each in written for file, size in each.sizes.items()}
    return manifest.Manifest(
        producer=f"onnx-seam {__version__}",
        source=manifest.Source(model.name, hash_of(model.path), data),
        strategy="",
        inputs=_tensors(inputs),
        outputs=_tensors(outputs),
        parts=[_entry(each, source, held) for each in written],
        notes=_sharing_notes(written, files),
        warnings=[warning for each in written for warning in each.warnings],
        file_bytes=files,
        overridable=_tensors({name: spec for each in written for name, spec in each.part.defaults.items()}),
    )


def _sharing_notes(written: list[Written], files: Mapping[str, int]) -> list[str]:
    saved = sum(size for each in written for size in each.sizes.values()) - sum(files.values())
    if not saved:
        return []
    return [
        f"The files take {format_size(sum(files.values()))} in all. "
        f"Sharing saves {format_size(saved)}; a part's size counts every file that it reads."
    ]


def _entry(written: Written, source: Graph, held: set[str]) -> manifest.PartEntry:
    """`held` names the weights of earlier parts, and gains this one's."""
    part, weights = written.part, _weight_sizes(written.part.model)
    shared = _bytes_on_disk(part.model) if part.weights == SHARED else Counter()
    duplicated = sum(size - shared[name] for name, size in weights.items() if name in held)
    held.update(weights)
    return manifest.PartEntry(
        file=part.file,
        device=part.device,
        sha256=written.hashes[part.file],
        data=[
            manifest.DataFile(name, digest) for name, digest in written.hashes.items() if name != part.file
        ],
        nodes=len(part.model.proto.graph.node),
        bytes=sum(written.sizes.values()),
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


def _bytes_on_disk(model: Model) -> Counter[str]:
    """Return how much of each weight, named as in `_weight_sizes`, goes to a data file."""
    graph = model.proto.graph
    tensors = [(tensor.name, tensor) for tensor in graph.initializer]
    tensors += [(node.output[0], t) for node in graph.node if node.output for t in protos.node_tensors(node)]
    sizes = Counter[str]()
    for name, tensor in tensors:
        sizes[name] += stored_bytes(tensor) if is_on_disk(tensor) else 0
    return sizes
