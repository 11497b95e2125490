"""Write parts, check that each loads, and describe them in a manifest."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import onnx
from onnx import ModelProto, NodeProto, TensorProto

from onnx_seam import __version__
from onnx_seam.backends.base import one_line
from onnx_seam.backends.registry import create_backend
from onnx_seam.chain import manifest
from onnx_seam.chain.parts import Part
from onnx_seam.graph import protos
from onnx_seam.graph.index import Graph, weights_of
from onnx_seam.graph.slicing import Slicer
from onnx_seam.graph.storage.model import Model, is_on_disk, may_refer_to_files
from onnx_seam.graph.storage.reader import load_model
from onnx_seam.graph.storage.writer import Layout, data_name, lay_out_shared
from onnx_seam.graph.tensors import TensorSpec, least_bytes, stored_bytes
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.errors import LoadError, SeamError, UnsupportedError
from onnx_seam.util.notation import format_size
from onnx_seam.util.option_groups import INSIDE, SHARED
from onnx_seam.util.progress import crash_context, with_progress

_THREADS = 2
_Files = tuple[dict[str, int], dict[str, str]]  # the sizes of those that a part reads, and the new hashes


class Written(NamedTuple):
    part: Part
    sizes: Mapping[str, int]  # of each file that it reads, its own first
    hashes: Mapping[str, str | None]  # by file
    warnings: list[str]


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
        for at, part in enumerate(with_progress(parts, "Writing parts", len(parts))):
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


class LoadCheck:
    def __init__(self, source: TypedGraph) -> None:
        self._source, self._backend = source, create_backend(source.choice)

    def warnings(self, part: Model) -> list[str]:
        """Raise if the part is at fault rather than the runtime or the source."""
        complaint, runtime = _checker_complaint(part.proto), self._source.choice.name
        error = self._load_error(part)
        if error is None:
            return (
                [f"{part.name} loads in {runtime}, but onnx.checker objects: {complaint}"]
                if complaint
                else []
            )
        if isinstance(error, UnsupportedError) and not complaint:
            return [
                f"{part.name} passes onnx.checker, but {runtime} here "
                f"lacks something that it uses: {error.cause}"
            ]
        for node, cause in () if self._source_loads else self._unloadable_nodes(part):
            return [
                f"{part.name} does not load in {runtime}, and neither does the source, because of "
                f"the {node.op_type} node {protos.label(node)!r}: {cause}"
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
    def _shapeless(self) -> Slicer:
        """Slices with no shapes that we could get wrong, and with float32 for a dtype that nothing gives."""
        types = {
            name: spec.without_shape() if spec.is_typed else TensorSpec(TensorProto.FLOAT)
            for name, spec in self._source.types.items()
        }
        return Slicer(self._source.graph, types)

    def _unloadable_nodes(self, part: Model) -> Iterator[tuple[NodeProto, str]]:
        """Load each of a part's nodes alone, as the source has it."""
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
            error = self._load_error(self._shapeless.slice(part.name, [index], inputs, outputs))
            if error is not None and (is_typed or isinstance(error, UnsupportedError)):
                yield node, error.cause


def _checker_complaint(original: ModelProto) -> str | None:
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
