"""Fix the length of what a Loop gathers, where constants alone decide how often it runs."""

from __future__ import annotations

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from onnx_seam.backends.registry import create_backend
from onnx_seam.backends.runner import Runner
from onnx_seam.chain.manifest import TRIP_COUNT
from onnx_seam.graph import protos
from onnx_seam.graph.index import Graph
from onnx_seam.graph.tensors import Array
from onnx_seam.util.errors import LoadError, RunError
from partitioner.passes.builder import GraphBuilder, Node, NoMatch, Replacements, Rule, Value, is_op, require
from partitioner.passes.context import RewriteContext
from partitioner.passes.edits import Edit

_MAX_TRIPS = 1 << 14


def fix_trip_counts(context: RewriteContext) -> list[Edit]:
    """Return an edit for each Loop whose count is known, and does not show in its outputs' shapes yet."""
    rule = Rule(TRIP_COUNT, ("Loop",), _fix_trip_count, is_exact=True)
    loops = (
        at for at, node in context.nodes.items() if is_op(node, "Loop") and at not in context.protected_nodes
    )
    return list(filter(None, (rule.edit_at(context, index) for index in loops)))


def _fix_trip_count(builder: GraphBuilder, node: Node) -> Replacements:
    """Give a Loop its count, and reshape what it gathers to that length, which inference can then follow."""
    old, typed = builder.proto(node), builder.context.typed
    gathered = list(filter(builder.is_needed, node.outputs[len(old.input) - 2 :]))
    require(any(not _has_fixed_length(builder, value) for value in gathered))
    require(typed.graph.is_deterministic(typed.graph.producer[gathered[0].name]))
    count = _trip_count(builder, old)
    require(0 < count <= _MAX_TRIPS)
    made = builder.add_copy(node, protos.copied(old))
    builder.nodes[-1].input[0] = builder.constant(count).name
    for value in gathered:
        copied = [0] * (len(builder.shape(value)) - 1)
        made[value] = builder.add("Reshape", made[value], builder.constant([count, *copied]))
    return made


def _has_fixed_length(builder: GraphBuilder, value: Value) -> bool:
    """Tell whether nothing reads a value but Reshapes to a fixed length."""
    return all(
        is_op(reader, "Reshape") and isinstance((builder.spec(reader.outputs[0]).shape or [None])[0], int)
        for reader in value.consumers()
    )


def _deciding(body: GraphProto) -> set[str]:
    """Return the tensors on which a body's condition depends, in this iteration or an earlier one."""
    sources = {name: protos.reads(node) for node in body.node for name in node.output}
    fed_back = zip(body.input[1:], body.output, strict=False)
    sources |= {state.name: (result.name,) for state, result in fed_back}
    pending, found = [body.output[0].name], set[str]()
    for name in pending:
        if name not in found:
            found.add(name)
            pending += sources.get(name, ())
    return found


def _counting_loop(loop: NodeProto, limit: str, steps: str) -> NodeProto:
    """Return a Loop with only what decides its condition. It gathers its step numbers in `steps`."""
    body = next(protos.bodies(loop))
    deciding = _deciding(body)
    carried = [at for at in range(2, len(loop.input)) if body.input[at].name in deciding]
    number = helper.make_node("Identity", [body.input[0].name], [f"{steps}/number"])
    counting = helper.make_graph(
        [*(node for node in body.node if not deciding.isdisjoint(node.output)), number],
        "counting",
        [body.input[at] for at in (0, 1, *carried)],
        [
            *(body.output[at - 1] for at in (1, *carried)),
            helper.make_tensor_value_info(number.output[0], TensorProto.INT64, None),
        ],
        [weight for weight in body.initializer if weight.name in deciding],
    )
    outputs = [*(f"{steps}/{at}" for at in carried), steps]
    return helper.make_node(
        "Loop", [limit, *(loop.input[at] for at in (1, *carried))], outputs, body=counting
    )


def _trip_count(builder: GraphBuilder, loop: NodeProto) -> int:
    """Run a Loop's condition alone, if it reads only constants, and count the iterations."""
    typed = builder.context.typed
    graph, stem = typed.graph, f"{protos.first_output(loop)}/{TRIP_COUNT}"
    limit, steps = f"{stem}/limit", f"{stem}/steps"
    counting = _counting_loop(loop, limit, steps)

    constants: dict[str, Array] = {}
    for name in filter(None, {loop.input[0], *protos.reads(counting)} - {limit}):
        constants[name] = builder.array(builder.context.values[name])
    most = constants[loop.input[0]].item() if loop.input[0] else _MAX_TRIPS + 1
    constants[limit] = np.array(min(most, _MAX_TRIPS + 1), np.int64)
    weights = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    result = helper.make_tensor_value_info(steps, TensorProto.INT64, None)
    proto = helper.make_model(
        helper.make_graph([counting], TRIP_COUNT, [], [result], weights),
        ir_version=max(graph.model.proto.ir_version, 4),
        opset_imports=graph.model.proto.opset_import,
    )
    try:
        return len(Runner(Graph(graph.model.with_proto(proto)), create_backend(typed.choice)).run({})[steps])
    except (LoadError, RunError) as error:
        raise NoMatch from error
