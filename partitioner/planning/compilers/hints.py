"""Say which flags would let a compiler take more of the model."""

from __future__ import annotations

from collections.abc import Iterator

from partitioner.common.errors import counted
from partitioner.common.quoting import command_line
from partitioner.model.sizes import shape_flag
from partitioner.model.tensors import Dim
from partitioner.planning.devices.rejections import Rejection
from partitioner.planning.devices.support import Support
from partitioner.shapes.typed import TypedGraph

_MOST_FLAGS = 4


def compiler_hints(typed: TypedGraph, support: Support) -> Iterator[str]:
    if not support.profile.compilers:
        return
    graph, foldable = typed.graph, _foldable(typed)
    for device, refused in support.refused.items():
        dynamic = [index for index, why in refused.items() if why.kind is Rejection.NOT_TAKEN_DYNAMIC]
        flags = list(_flags_that_fix_sizes(typed))
        if dynamic and flags:
            yield (
                f"{counted(len(dynamic), 'node')} that {device} does not take have shapes that are not "
                f"fixed. Give {command_line(*flags[: 2 * _MOST_FLAGS])}, with a number for each N. "
                "--rewrite can then fold the sizes in."
            )
            continue
        untaken = {index for index, why in refused.items() if why.kind is Rejection.NOT_TAKEN}
        if untaken and untaken >= set(graph.live) - graph.constant:
            name = support.profile.compilers[device].name
            yield f"{name} takes no node at all. Check its options, such as the chip's number."
        elif blocked := [
            at for at in untaken if at in foldable or foldable.intersection(graph.predecessors(at))
        ]:
            yield (
                f"{counted(len(blocked), 'node')} that {device} does not take make or read values that are "
                "known in advance, such as shapes. Add --rewrite to fold those into constants."
            )


def _flags_that_fix_sizes(typed: TypedGraph) -> Iterator[str]:
    symbols: dict[Dim, None] = {}
    for name in typed.graph.inputs:
        spec = typed.input_types[name]
        if spec.kind == "tensor" and not spec.is_static:
            sizes = [size for size in spec.shape or [None] if not isinstance(size, int)]
            if all(size and size.isidentifier() for size in sizes):
                symbols |= dict.fromkeys(sizes)
            else:
                yield from shape_flag(name, spec)
    yield from (word for symbol in symbols for word in ("--dim", f"{symbol}=N"))


def _foldable(typed: TypedGraph) -> set[int]:
    """Return the nodes whose results follow from weights and fixed shapes alone."""
    graph = typed.graph
    found = {index for index in graph.constant if graph.reads[index]}
    for index in graph.live:
        reads = graph.reads[index]
        if graph.nodes[index].op_type in ("Shape", "Size"):
            is_known = typed.types[reads[0]].is_static
        else:
            is_known = all(graph.is_constant(name) or graph.producer.get(name) in found for name in reads)
        if is_known and reads and not graph.is_random(index):
            found.add(index)
    # These stay, or the weights would grow fourfold.
    return {index for index in found if graph.nodes[index].op_type != "DequantizeLinear"}
