"""Write parts, check that each loads, and describe them in a manifest."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import onnx
from onnx import ModelProto, NodeProto, TensorProto

from onnx_seam import __version__
from onnx_seam.backends.registry import create_backend
from onnx_seam.chain import manifest
from onnx_seam.chain.compiled import seal
from onnx_seam.chain.parts import Part
from onnx_seam.graph import protos
from onnx_seam.graph.index import Graph, weights_of
from onnx_seam.graph.slicing import Slicer
from onnx_seam.graph.storage.hashing import Crc32, Digest, FileHasher, digest_of
from onnx_seam.graph.storage.model import Model, is_on_disk, may_refer_to_files
from onnx_seam.graph.storage.reader import load_model
from onnx_seam.graph.storage.writer import Layout, data_name, lay_out_copies, lay_out_shared
from onnx_seam.graph.tensors import TensorSpec, min_bytes, stored_bytes
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.errors import LoadError, SeamError, UnsupportedError
from onnx_seam.util.messages import Kind, Message, one_line
from onnx_seam.util.notation import format_size
from onnx_seam.util.option_groups import INSIDE, SHARED
from onnx_seam.util.progress import crash_context, with_progress

logger = logging.getLogger(__name__)

_THREADS = 2
# The parts' SHA-256 covers every weight already, and a second one can take half of a split's time.
_MAX_SOURCE_WITH_SHA256 = 100_000_000
_Files = tuple[dict[str, int], dict[str, Digest]]  # the sizes of those that a part reads, and the new digests


class WrittenPart(NamedTuple):
    """A part that is on disk, or would be, with what the manifest needs to know of its files."""

    part: Part
    sizes: Mapping[str, int]  # of each file that it reads, its own first
    digests: Mapping[str, Digest]  # by file; none in a dry run
    warnings: list[Message]


class LoadWarning(Kind):
    """Why a part was written although the runtime or onnx.checker rejects it."""

    CHECKER_OBJECTS = "{part} loads in {runtime}, but onnx.checker objects: {cause}"
    UNSUPPORTED = "{part} passes onnx.checker, but {runtime} here lacks something that it uses: {cause}"
    SOURCE_FAILS_TOO = (
        "{part} does not load in {runtime}, and neither does the source, because of "
        "the {op} node {node!r}: {cause}"
    )


class SizeNote(Kind):
    """What the table of parts does not show of their sizes."""

    SHARING = (
        "The files take {total} in all. Sharing saves {saved}; a part's size counts every file that it reads."
    )


def write_parts(parts: list[Part], folder: Path | None, source: TypedGraph) -> list[WrittenPart]:
    """Write and check each part. With no folder, only check them."""
    is_shared = any(part.weights == SHARED for part in parts)
    shared = lay_out_shared({part.file: part.model for part in parts}) if is_shared else []
    # A file is written with the first part that reads it.
    first_reader = {
        file: position for position, layout in reversed(list(enumerate(shared))) for file in layout.files
    }

    def write(position: int) -> _Files:
        layout = shared[position] if shared else _unshared_layout(parts[position])
        layout = Layout({**layout.files, **lay_out_copies(parts[position].compiled).files})
        own = (file for file in layout.files if first_reader.get(file, position) == position)
        return layout.sizes, {file: digest_of(layout.writing(folder, file)) for file in own} if folder else {}

    def check(part: Part, needed: list[Future[_Files]]) -> list[Message]:
        for job in needed:
            job.result()
        return load_check.run(load_model(folder / part.file) if folder else part.model)

    # Copying, hashing and most of loading release the interpreter, so they all overlap.
    writers = ThreadPoolExecutor(_THREADS)
    checkers = ThreadPoolExecutor(min(source.choice.concurrent_runs, _THREADS))
    try:
        # One file is hashed by one thread, so a large one that came last would leave the others idle.
        order = sorted(range(len(parts)), key=lambda at: -_bytes_on_disk(parts[at].model).total())
        writes = {at: writers.submit(write, at) for at in order}
        load_check = _LoadCheck(source)
        checks = {
            at: checkers.submit(
                check, parts[at], [writes[each] for each in range(0 if shared else at, at + 1)]
            )
            for at in order
        }
        results, digests = [], dict[str, Digest]()
        for at, part in enumerate(with_progress(parts, "Writing parts", len(parts))):
            sizes, new_digests = writes[at].result()
            digests |= new_digests
            own = {file: digests[file] for file in sizes if folder}
            results.append(WrittenPart(part, sizes, own, checks[at].result()))
            logger.info(
                "%s %s: %s", "wrote" if folder else "checked", part.file, format_size(sum(sizes.values()))
            )
        return results
    finally:
        for pool in (writers, checkers):
            pool.shutdown(wait=False, cancel_futures=True)
        for pool in (writers, checkers):
            pool.shutdown()


def _unshared_layout(part: Part) -> Layout:
    """Lay out the files of a part that shares none, and refuse one that is too large for a single file."""
    layout = part.layout()
    if part.weights == INSIDE and data_name(part.file) in layout.files:
        raise SeamError(
            f"{part.file} is {format_size(layout.size)}, and an .onnx file cannot hold more than 2 GiB",
            "Add --max-size 2GB, or use --weights beside.",
        )
    return layout


class _LoadCheck:
    """Checks that parts load, and tells a part's own fault from the runtime's or the source's."""

    def __init__(self, source: TypedGraph) -> None:
        self._source, self._backend = source, create_backend(source.choice)

    def run(self, part: Model) -> list[Message]:
        """Load a part. Raise if it is at fault, and return a warning if the runtime or the source is."""
        facts = {"part": part.name, "runtime": self._source.choice.name}
        checker_error, error = _checker_error(part.proto), self._load_error(part)
        if error is None:
            return [LoadWarning.CHECKER_OBJECTS(**facts, cause=checker_error)] if checker_error else []
        if isinstance(error, UnsupportedError) and not checker_error:
            return [LoadWarning.UNSUPPORTED(**facts, cause=error.cause)]
        for node, cause in () if self._source_loads else self._unloadable_nodes(part):
            return [
                LoadWarning.SOURCE_FAILS_TOO(**facts, op=node.op_type, node=protos.label(node), cause=cause)
            ]
        raise SeamError(
            f"{part.name} would not load, so nothing was written: {error.cause}",
            "Check that the source model loads in onnxruntime, and that any shapes and dtypes given fit it.",
        ) from error

    def _load_error(self, model: Model) -> LoadError | None:
        try:
            with crash_context(f"loading {model.name}"):
                self._backend.load(model)
        except LoadError as error:
            return error
        return None

    @cached_property
    def _source_loads(self) -> bool:
        return self._load_error(self._source.graph.model) is None

    @cached_property
    def _shapeless_slicer(self) -> Slicer:
        """A slicer that declares no shapes, which we could get wrong, and float32 for an unknown dtype."""
        types = {
            name: spec.without_shape() if spec.is_typed else TensorSpec(TensorProto.FLOAT)
            for name, spec in self._source.types.items()
        }
        return Slicer(self._source.graph, types)

    def _unloadable_nodes(self, part: Model) -> Iterator[tuple[NodeProto, str]]:
        """Yield each of a part's nodes that does not load alone, as the source has it, with the cause."""
        graph, types = self._source.graph, self._source.types
        made = (name for node in part.proto.graph.node for name in node.output if name in graph.producer)
        for index in dict.fromkeys(graph.producer[name] for name in made):
            node = graph.nodes[index]
            inputs = [name for name in graph.reads[index] if name not in graph.weights]
            is_typed = all(types[name].is_typed for name in inputs)
            # With a made-up dtype, a failure means something only if the op itself is unknown.
            if protos.is_op(node, "Constant") or (not is_typed and protos.is_standard(node)):
                continue
            outputs = dict.fromkeys(graph.writes[index], TensorSpec())
            error = self._load_error(self._shapeless_slicer.slice(part.name, [index], inputs, outputs))
            if error is not None and (is_typed or isinstance(error, UnsupportedError)):
                yield node, error.cause


def _checker_error(original: ModelProto) -> str | None:
    """Return onnx.checker's objection to a model, if it has one. No data file is read."""
    proto = protos.copied(original)
    for tensor, _ in protos.all_tensors(proto) if may_refer_to_files(proto) else ():
        if is_on_disk(tensor):
            tensor.external_data[0].value = "#"  # the checker's sign for data that is not in a file
    for value in (*proto.graph.input, *proto.graph.output):
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.shape.SetInParent()  # an unknown rank gets its own warning
    try:
        onnx.checker.check_model(proto)
    except onnx.checker.ValidationError as error:
        return one_line(error)
    return None


def build_manifest(
    source: Graph,
    written: list[WrittenPart],
    inputs: Mapping[str, TensorSpec],
    outputs: Mapping[str, TensorSpec],
    hashes: FileHasher | None = None,
    unused_defaults: Mapping[str, TensorSpec] | None = None,
) -> manifest.Manifest:
    """Build the manifest of written parts, with all that does not depend on the strategy.

    `hashes` comes from `source_hasher`.
    """
    model = source.model
    found = {path: digest for path in model.files if hashes and (digest := hashes.get(path))}
    is_crc32 = hashes is not None and hashes.algorithm is Crc32
    sha256, crc32 = ({}, [found[path] for path in model.files]) if is_crc32 else (found, [])
    data = [manifest.DataFile(name, sha256.get(path)) for name, path in model.named_files.items()]
    seen_weights: set[str] = set()
    return manifest.Manifest(
        producer=f"onnx-seam {__version__}",
        source=manifest.Source(model.name, sha256.get(model.path), data),
        source_crc32=crc32,
        strategy="",
        inputs=_tensor_records(inputs),
        outputs=_tensor_records(outputs),
        parts=[_part_entry(each, source, seen_weights) for each in written],
        file_bytes=_file_sizes(written),
        file_checksums={file: digest.checksum for each in written for file, digest in each.digests.items()},
        overridable=_tensor_records(
            {name: spec for each in written for name, spec in each.part.defaults.items()}
            | dict(unused_defaults or {})
        ),
    )


def source_hasher(model: Model) -> FileHasher:
    """Start hashing a source's files for its manifest."""
    is_large = sum(path.stat().st_size for path in model.files) > _MAX_SOURCE_WITH_SHA256
    return FileHasher(model.files, Crc32) if is_large else FileHasher(model.files)


def load_warnings(written: list[WrittenPart]) -> list[Message]:
    """Return what the check that each part loads had to say."""
    return [warning for each in written for warning in each.warnings]


def _file_sizes(written: list[WrittenPart]) -> dict[str, int]:
    return {file: size for each in written for file, size in each.sizes.items()}


def sharing_notes(written: list[WrittenPart]) -> list[Message]:
    files = _file_sizes(written)
    saved = sum(size for each in written for size in each.sizes.values()) - sum(files.values())
    return (
        [SizeNote.SHARING(total=format_size(sum(files.values())), saved=format_size(saved))] if saved else []
    )


def _part_entry(written: WrittenPart, source: Graph, seen_weights: set[str]) -> manifest.PartEntry:
    """Describe one part for the manifest.

    `seen_weights` names the weights of earlier parts, and gains this one's.
    """
    part, weights = written.part, _weight_sizes(written.part.model)
    shared = _bytes_on_disk(part.model) if part.weights == SHARED else Counter()
    duplicated = sum(size - shared[name] for name, size in weights.items() if name in seen_weights)
    seen_weights.update(weights)
    sha256 = {name: digest.sha256 for name, digest in written.digests.items()}
    files = {name: manifest.DataFile(name, sha256.get(name)) for name in written.sizes}
    compiled = [files.pop(path.name) for path in part.compiled]
    entry = manifest.PartEntry(
        file=part.file,
        device=part.device,
        sha256=sha256.get(part.file),
        data=[each for name, each in files.items() if name != part.file],
        nodes=len(part.model.proto.graph.node),
        bytes=sum(written.sizes.values()),
        weight_bytes=sum(weights.values()),
        duplicated_bytes=duplicated,
        crossing_bytes=sum(
            min_bytes(spec) for name, spec in part.inputs.items() if name not in source.inputs
        ),
        inputs=_tensor_records(part.inputs),
        outputs=_tensor_records(part.outputs),
        optimization=part.optimization,
        compiled=compiled,
        compiled_for=part.compiled_for,
    )
    if entry.compiled_for is None or entry.sha256 is None:
        return entry
    return replace(entry, compiled_for=replace(entry.compiled_for, seal=seal(entry)))


def _tensor_records(specs: Mapping[str, TensorSpec]) -> list[manifest.Tensor]:
    return [
        manifest.Tensor(name, spec.type_name(), None if spec.leaf.shape is None else list(spec.leaf.shape))
        for name, spec in specs.items()
    ]


def _weight_sizes(model: Model) -> dict[str, int]:
    """Return the bytes of each initializer, and of what each node's attributes hold, by its first output."""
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
