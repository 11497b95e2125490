"""Find out why a compiler refuses the nodes that fell back, once the plan is made.

A node is compiled alone. The compiler's own reason is passed on if it logs one. Otherwise variants of the
node are compiled, and the first that is taken tells the user what would help.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Hashable, Iterator, Set
from dataclasses import replace

from onnx import ModelProto, TensorProto

from onnx_seam.backends.compiler import Compiler
from onnx_seam.graph.storage.model import Model
from onnx_seam.graph.tensors import dtype_name, is_float, is_integer
from onnx_seam.util.messages import Kind, Message
from onnx_seam.util.progress import with_progress
from partitioner.planning.compilers import variants
from partitioner.planning.compilers.query import CapabilityQuery, signature_of
from partitioner.planning.devices.profile import Rejection
from partitioner.planning.devices.support import OperatorSupport
from partitioner.planning.plan import Plan

logger = logging.getLogger(__name__)

_NOT_TAKEN = (Rejection.UNSUPPORTED, Rejection.UNSUPPORTED_DYNAMIC)
_MAX_KINDS = 24  # of node, for each device. Each takes at most 7 loads of a model of that node alone.
_TRIAL_RANKS = (5, 4)


class Cause(Kind):
    """Why a compiler does not take a node, or what would make it."""

    OWN_WORDS = "{words}"
    ONLY_INTEGERS = "it takes only integers, so quantise the model, as --precision does"
    NEIGHBORS = "it takes the node alone, but not among its neighbours"
    RANK = "it takes one of rank {lower}, but not of rank {rank}"
    DTYPE = "it takes one in {other}, but not in {dtype}"
    NOT_ONLY_SIZES = "its shapes are not fixed, and even with fixed ones, {why}"


def with_reasons(support: OperatorSupport, plan: Plan) -> Plan:
    """Return the plan with a cause added to the compilers' refusals, for the commonest kinds of node."""
    fallbacks = dict(plan.fallbacks)
    units: dict[int, list[int]] = {}  # the nodes of a unit fall back together, and share one record of why
    for index, fallback in fallbacks.items():
        units.setdefault(id(fallback), []).append(index)
    for device, compiler in support.profile.compilers.items():
        refused, ops = support.refused[device], support.graph.op_types
        nodes = {
            i for i in fallbacks.keys() & refused.keys() if fallbacks[i].rejections.get(device) == refused[i]
        }
        for index, cause in _causes(CapabilityQuery(support, device), nodes):
            explained = Rejection.EXPLAINED(compiler=compiler.name, op=ops[index], why=cause)
            better = fallbacks[index]._replace(rejections=fallbacks[index].rejections | {device: explained})
            fallbacks |= dict.fromkeys(units[id(plan.fallbacks[index])], better)
    return replace(plan, fallbacks=fallbacks)


def float_nodes_refused(query: CapabilityQuery) -> list[int]:
    """Return the nodes that a compiler has refused or failed on, as it takes only integers."""
    refused, kinds = query.support.refused[query.device], (*_NOT_TAKEN, Rejection.COMPILE_FAILURE)
    return [index for index, why in refused.items() if why.kind in kinds and query.needs_quantizing(index)]


def _causes(query: CapabilityQuery, nodes: Set[int]) -> Iterator[tuple[int, Message]]:
    """Yield the nodes for which a cause is found. Nodes that are alike in every way share one search."""
    support, compiler, subgraphs, device = query.support, query.compiler, query.subgraphs, query.device
    graph, floats = support.graph, nodes & set(float_nodes_refused(query))
    yield from ((index, Cause.ONLY_INTEGERS()) for index in floats)
    by_op: dict[str, dict[Hashable, list[int]]] = {}
    for index in sorted(nodes - floats) if compiler.is_quick_to_ask else ():
        if support.refused[device][index].kind in _NOT_TAKEN:
            operands = tuple(_operand_key(support, name) for name in graph.nodes[index].input if name)
            key = signature_of(graph.nodes[index]), operands, index in support.grouped
            by_op.setdefault(graph.op_types[index], {}).setdefault(key, []).append(index)
    # Every op has a turn before any has a second.
    turns = itertools.zip_longest(
        *(sorted(kinds.values(), key=len, reverse=True) for kinds in by_op.values())
    )
    kinds = [alike for turn in turns for alike in sorted(filter(None, turn), key=len, reverse=True)]
    del kinds[_MAX_KINDS:]
    for alike in with_progress(kinds, f"Asking {compiler.name} why it refuses nodes", len(kinds)):
        cause = _cause(compiler, subgraphs.model(subgraphs.with_qdq_and_constants(alike[:1])))
        logger.info("%s: the cause for %r: %s", device, graph.label(alike[0]), cause or "none was found")
        yield from ((index, cause) for index in alike if cause)


def _operand_key(support: OperatorSupport, name: str) -> Hashable:
    """Return what a compiler may go by in an operand: its type, and the values of a small constant."""
    value = support.types.constant_values.get(name)
    settings = None if value is None or is_float(support.types[name].dtype) else tuple(value.flat)
    return support.types[name], support.graph.is_constant(name), settings


def _cause(compiler: Compiler, model: Model) -> Message | None:
    """Find why the compiler refuses a model of one node. That its shapes are not fixed is known already."""
    if all(spec.is_static for spec in variants.input_specs(model.proto)):
        return Cause.NEIGHBORS() if compiler.takes(model) else _cause_at_fixed_sizes(compiler, model)
    fixed = model.with_proto(variants.with_fixed_sizes(model.proto))
    why = _cause_at_fixed_sizes(compiler, fixed) if compiler.compile(fixed).cpu_nodes else None
    return why and Cause.NOT_ONLY_SIZES(why=why)


def _cause_at_fixed_sizes(compiler: Compiler, model: Model) -> Message | None:
    if words := compiler.refusal_reasons(model):
        return Cause.OWN_WORDS(words=words[0].rstrip("."))
    taken = (cause for cause, proto in _variants(model.proto) if compiler.takes(model.with_proto(proto)))
    return next(taken, None)


def _variants(proto: ModelProto) -> Iterator[tuple[Message, ModelProto]]:
    """Yield each variant that is worth a try, after what it shows if the compiler takes it."""
    specs = variants.input_specs(proto)
    if not specs or not all(spec.is_static for spec in specs):
        return
    outputs = (value.type.tensor_type.shape.dim for value in proto.graph.output)
    rank = max(map(len, (*(spec.shape or () for spec in specs), *outputs)))
    for lower in (lower for lower in _TRIAL_RANKS if lower < rank):
        yield Cause.RANK(rank=rank, lower=lower), variants.with_rank(proto, rank, lower)
    dtype = next((spec.dtype for spec in specs if spec.dtype != TensorProto.FLOAT), 0)
    is_whole = is_integer(dtype) or dtype == TensorProto.BOOL
    for other in (
        [TensorProto.INT32, TensorProto.FLOAT] if is_whole else [TensorProto.FLOAT] if is_float(dtype) else []
    ):
        if other != dtype:
            cause = Cause.DTYPE(dtype=dtype_name(dtype), other=dtype_name(other))
            yield cause, variants.with_dtype(proto, dtype, other)
