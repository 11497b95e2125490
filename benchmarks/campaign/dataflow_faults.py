"""Faults in where values flow and in the range that they may take. Many show only on certain inputs."""

import numpy as np
from onnx import helper, numpy_helper

from benchmarks.campaign.convention_faults import constant, feeds_product, float_type, store
from benchmarks.campaign.faults import (
    PASSING,
    PRODUCTS,
    flowing,
    is_table,
    on_node,
    on_weight,
    readers,
    set_to,
    setting,
    stored,
)

TRACED_KEYS, MOST_KEYS = 64, 4096


def working(graph, ops):
    """Return the nodes of these ops that work on the graph's inputs, and not on constants or shapes."""
    live = flowing(graph)
    return [node for node in graph.node if node.op_type in ops and node.output[0] in live]


def insert(graph, before, op_type, *operands, **attributes):
    """Put a new node before another, and return its output. An operand is a name or an array."""
    name = f"planted_node_{len(graph.node)}"
    inputs = [each if isinstance(each, str) else constant(graph, each) for each in operands]
    new = helper.make_node(op_type, inputs, [name], name, **attributes)
    graph.node.insert(list(graph.node).index(before), new)
    return name


def with_inserted(graph, node):
    return [node, *(other for other in graph.node if other.name.startswith("planted"))]


def indices(*values):
    return np.array(values, np.int64)


def branch_early(graph, rng, samples):
    """One of the branches that leave a tensor reads it before its activation, bias or shift."""
    live, places = flowing(graph), []
    for maker in working(graph, ("Relu", "Tanh", "Sigmoid", "HardSwish", "Add", "Mul")):
        sources, after = live.intersection(maker.input), readers(graph, maker.output[0])
        after = [node for node in after if node.op_type not in ("Shape", "MatMulInteger")]
        if len(sources) == 1 and len(after) > 1:
            places += [(maker, min(sources), node) for node in after]
    maker, source, node = rng.choice(places)
    makers = {other.output[0]: other for other in graph.node}
    for position, name in enumerate(node.input):
        while name in makers and makers[name].op_type in PASSING:
            name = makers[name].input[0]
        if name == maker.output[0]:
            node.input[position] = source
    return [node]


def reshape_for_transpose(graph, rng, samples):
    node = rng.choice(working(graph, ("Transpose",)))
    order = setting(node, "perm")
    node.input.append(
        insert(graph, node, "Gather", insert(graph, node, "Shape", node.input[0]), indices(*order))
    )
    node.op_type = "Reshape"
    node.ClearField("attribute")
    return with_inserted(graph, node)


def slice_shifted(graph, rng, samples):
    """A Slice keeps its length, and starts one place early."""
    held = stored(graph)
    slices = [node for node in working(graph, ("Slice",)) if held.keys() >= set(node.input[1:])]
    bounds = [(node, [numpy_helper.to_array(held[name]) for name in node.input[1:3]]) for node in slices]
    node, (starts, ends) = rng.choice([each for each in bounds if each[1][0].min() > 0])
    is_open = ends >= 2**31 - 1
    node.input[1:3] = [constant(graph, starts - 1), constant(graph, np.where(is_open, -1, ends - 1))]
    return [node]


def late_keys_ignored(graph, rng, samples):
    """A mask was traced at the length of the exporter's example, and hides every key after it."""
    node = rng.choice([node for node in working(graph, ("Softmax",)) if feeds_product(graph, node)])
    scores = node.input[0]
    mask = np.where(np.arange(MOST_KEYS) < TRACED_KEYS, 0, -1e4).astype(float_type(graph, scores))
    keys = insert(graph, node, "Gather", insert(graph, node, "Shape", scores), indices(-1))
    node.input[0] = insert(graph, node, "Add", scores, insert(graph, node, "Slice", mask, indices(0), keys))
    return with_inserted(graph, node)


def batch_pooled(graph, rng, samples):
    """A mean takes in the batch's axis too, which is harmless for a batch of one."""
    means = [node for node in working(graph, ("ReduceMean",)) if setting(node, "keepdims", 1)]
    node = rng.choice([node for node in means if setting(node, "axes")])
    set_to("axes", lambda axes: [0, *axes])(node)
    graph.ClearField("value_info")
    return [node]


def ids_in_float16(table, samples):
    """A runtime without integers rounds the ids above 2,048, and so reads a neighbour's row."""
    return table.take(np.arange(len(table)).astype(np.float16).astype(int), axis=0, mode="clip")


def input_limited(low, high):
    def plant(graph, rng, samples):
        products, live = working(graph, set(PRODUCTS) - {"MatMulInteger"}), flowing(graph)
        node = rng.choice([node for node in products if node.input[0] in live])
        bounds = (np.array(bound, float_type(graph, node.input[0])) for bound in (low, high))
        node.input[0] = insert(graph, node, "Clip", node.input[0], *bounds)
        return with_inserted(graph, node)

    return plant


def range_narrowed(graph, rng, samples):
    """Calibration saw a third of an activation's range. Its Q and DQ agree, so only large values suffer."""
    held = stored(graph)
    node = rng.choice([node for node in working(graph, ("QuantizeLinear",)) if node.input[1] in held])
    scale = constant(graph, np.asarray(numpy_helper.to_array(held[node.input[1]]) / np.float32(3)))
    for each in (node, *(other for other in graph.node if node.output[0] in other.input)):
        each.input[1] = scale
    made_by = [other for other in graph.node if node.input[0] in other.output]
    return [node, *made_by, *readers(graph, node.output[0])]


def forget_bias_repeated(graph, rng, samples):
    """TensorFlow's forget_bias of 1 is added to a bias that already holds it."""
    held = stored(graph)
    node = rng.choice([node for node in working(graph, ("LSTM",)) if held.keys() & node.input[3:4]])
    bias, size = numpy_helper.to_array(held[node.input[3]]).copy(), setting(node, "hidden_size")
    bias[:, 2 * size : 3 * size] += 1
    store(held[node.input[3]], bias)
    return [node]


def is_forward(node):
    return setting(node, "direction", b"forward") == b"forward"


def is_gain(values):
    return values.dtype.kind == "f" and 8 < values.size == max(values.shape)


def is_fractional(values):
    return values.dtype.kind == "f" and values.size == 1 and values.item() > 1 and values.item() % 1 > 0


def exceeds_int16(values):
    return values.dtype == np.int32 and np.abs(values).max() >= 2**15


DATAFLOW_FAULTS = {
    "a branch taken one node early": branch_early,
    "Reshape for Transpose": reshape_for_transpose,
    "a Slice one place early": slice_shifted,
    "keys after the 64th ignored": late_keys_ignored,
    "a mean taken across the batch": batch_pooled,
    "token ids rounded to float16": on_weight(("Gather",), is_table, ids_in_float16),
    "a layer's input read as unsigned": input_limited(0, 6e4),
    "a layer's input saturated at 8": input_limited(-8, 8),
    "a calibrated range too narrow": range_narrowed,
    "a bias saturated to int16": on_weight(
        ("Conv", "Gemm"), exceeds_int16, lambda w, _: np.clip(w, -(2**15), 2**15 - 1)
    ),
    "a forget bias added again": forget_bias_repeated,
    "a sequence read backwards": on_node(
        ("LSTM", "GRU"), set_to("direction", lambda _: "reverse"), is_forward
    ),
    "channels' gains left at one": on_weight(("Mul",), is_gain, lambda w, _: np.ones_like(w)),
    "a constant cut to an integer": on_weight(("Mul", "Div", "Add"), is_fractional, lambda w, _: np.trunc(w)),
}
