"""Faults that converters and people really make. Each returns the nodes where its error enters.

A fault raises IndexError where the graph has no place for it.
"""

import numpy as np
from onnx import helper, numpy_helper

PRODUCTS = ("Conv", "ConvTranspose", "MatMul", "Gemm", "MatMulInteger", "FusedMatMul")
PASSING = ("DequantizeLinear", "QuantizeLinear", "DynamicQuantizeLinear", "Cast", "Identity")
ACTIVATIONS = ("Relu", "Erf", "Tanh", "Sigmoid", "HardSigmoid", "HardSwish", "Gelu", "Clip")


def stored(graph):
    found = {tensor.name: tensor for tensor in graph.initializer}
    return found | {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}


def readers(graph, name):
    """Return the nodes that work on a tensor, past any that only convert it."""
    found = []
    for node in graph.node:
        if name in node.input:
            found += readers(graph, node.output[0]) or [node] if node.op_type in PASSING else [node]
    return found


def operands(graph, ops, is_wanted):
    """Return each constant that one of these ops reads as data, with the node."""
    held, makers = stored(graph), {node.output[0]: node for node in graph.node}
    found = []
    for node in (node for node in graph.node if node.op_type in ops):
        for name in node.input[:2] if node.op_type == "MatMulInteger" else node.input:
            while name not in held and name in makers and makers[name].op_type in PASSING:
                name = makers[name].input[0]
            if name in held and held[name].data_type and is_wanted(numpy_helper.to_array(held[name])):
                found.append((name, held[name]))
    return found


def on_weight(ops, is_wanted, change):
    def plant(graph, rng, samples):
        name, tensor = rng.choice(operands(graph, ops, is_wanted))
        values = numpy_helper.to_array(tensor)
        changed = change(values.astype(np.float64), samples)
        if values.dtype.kind in "iu":
            changed = np.clip(np.rint(changed), np.iinfo(values.dtype).min, np.iinfo(values.dtype).max)
        tensor.CopyFrom(numpy_helper.from_array(np.asarray(changed).astype(values.dtype), tensor.name))
        return readers(graph, name)

    return plant


def on_matrix(change, is_wanted=lambda values: True):
    return on_weight(PRODUCTS, lambda w: w.ndim > 1 and w.size > 64 and is_wanted(w), lambda w, _: change(w))


def on_scalar(ops, low, high, value):
    def is_wanted(values):
        return values.size == 1 and values.dtype.kind == "f" and low <= float(values.item()) <= high

    return on_weight(ops, is_wanted, lambda w, _: np.full_like(w, value(w.item())))


def without_rows(values, rows):
    values[rows] = 0
    return values


def on_node(ops, change, is_wanted=lambda node: True):
    def plant(graph, rng, samples):
        node = rng.choice([node for node in graph.node if node.op_type in ops and is_wanted(node)])
        change(node)
        return [node]

    return plant


def setting(node, name, default=None):
    return next((helper.get_attribute_value(item) for item in node.attribute if item.name == name), default)


def set_to(name, value):
    def change(node):
        new = value(setting(node, name))
        kept = [item for item in node.attribute if item.name != name]
        node.ClearField("attribute")
        node.attribute.extend([*kept, helper.make_attribute(name, new)])

    return change


def become(op_type, operands=None):
    def change(node):
        node.op_type = op_type
        node.ClearField("attribute")
        del node.input[operands or len(node.input) :]

    return change


def read_by(node):
    """Return a node's inputs, and the names that its bodies read."""
    inner = (each for item in node.attribute for each in item.g.node)
    return [*node.input, *(name for each in inner for name in read_by(each))]


def flowing(graph):
    """Return the tensors that depend on the graph's inputs. The float16 converter leaves nodes unsorted."""
    names, known = {value.name for value in graph.input}, 0
    while known < len(names):
        known = len(names)
        for node in graph.node:
            if names.intersection(read_by(node)) and node.op_type != "Shape":
                names.update(filter(None, node.output))
    return names


def skip_lost(graph, rng, samples):
    live = flowing(graph)
    return on_node(("Add",), become("Identity", 1), lambda node: live.issuperset(node.input))(
        graph, rng, samples
    )


def node_dropped(graph, rng, samples):
    outputs = {value.name for value in graph.output}
    node = rng.choice([n for n in graph.node if n.op_type in ACTIVATIONS and n.output[0] not in outputs])
    after = readers(graph, node.output[0])
    for reader in graph.node:
        reader.input[:] = [node.input[0] if name == node.output[0] else name for name in reader.input]
    graph.node.remove(node)
    return [node, *after]


def weights_swapped(graph, rng, samples):
    matrices = operands(graph, PRODUCTS, lambda values: values.ndim > 1 and values.size > 64)
    name, first = rng.choice(matrices)
    other, second = rng.choice([(n, t) for n, t in matrices if n != name and t.dims == first.dims])
    arrays = [numpy_helper.to_array(tensor) for tensor in (first, second)]
    for tensor, array in zip((second, first), arrays, strict=True):
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    return readers(graph, name) + readers(graph, other)


def on_quantizer(position, change):
    """Change how one DequantizeLinear reads an activation, and not how it was quantised."""

    def plant(graph, rng, samples):
        held, live = stored(graph), flowing(graph)
        node = rng.choice([n for n in graph.node if n.op_type == "DequantizeLinear" and n.input[0] in live])
        values = numpy_helper.to_array(held[node.input[position]])
        node.input[position] = "planted"
        graph.initializer.append(numpy_helper.from_array(np.asarray(change(values), values.dtype), "planted"))
        made_by = next(other for other in graph.node if node.input[0] in other.output).input[0]
        return readers(graph, node.output[0]) + [other for other in graph.node if made_by in other.output]

    return plant


def is_padded(node):
    return min(setting(node, "pads", [0])) > 0


def is_table(values):
    return values.ndim == 2 and len(values) > 9999


FAULTS = {
    "a weight zeroed": on_matrix(np.zeros_like),
    "a weight negated": on_matrix(np.negative),
    "a weight halved": on_matrix(lambda w: w / 2),
    "a weight 10% too small": on_matrix(lambda w: w * 0.9),
    "a weight transposed": on_matrix(lambda w: w.swapaxes(-1, -2), lambda w: w.shape[-1] == w.shape[-2] > 1),
    "a weight read one value late": on_matrix(lambda w: np.roll(w, 1)),
    "a weight's last quarter lost": on_matrix(lambda w: without_rows(w, slice(len(w) * 3 // 4, None))),
    "a weight's largest channel lost": on_matrix(
        lambda w: without_rows(w, np.abs(w).reshape(len(w), -1).sum(1).argmax())
    ),
    "a weight rounded to 3 bits": on_matrix(lambda w: np.round(w / abs(w).max() * 3) * abs(w).max() / 3),
    "two weights swapped": weights_swapped,
    "a bias lost": on_weight(
        ("Add", "Conv", "Gemm"), lambda w: 8 < w.size == max(w.shape) and w.any(), lambda w, _: w * 0
    ),
    "a token's row zeroed": on_weight(
        ("Gather",), is_table, lambda w, samples: without_rows(w, samples[0]["input_ids"][0, 2])
    ),
    "late positions zeroed": on_weight(
        ("Gather",), lambda w: w.ndim == 2 and len(w) == 512, lambda w, _: without_rows(w, slice(128, None))
    ),
    "a mask ignored": on_scalar(("Mul", "Where"), -np.inf, -9999, lambda _: 0),
    "an epsilon of 0.1": on_scalar(("Add",), 1e-13, 1e-4, lambda _: 0.1),
    "a constant doubled": on_scalar(("Mul", "Div", "Add"), 0.01, 100, lambda value: value * 2),
    "a Clip's bound lost": on_node(("Clip",), become("Relu", 1)),
    "an activation dropped": node_dropped,
    "another activation": on_node(ACTIVATIONS, become("Softsign", 1)),
    "a skip connection lost": skip_lost,
    "Sub for Add": on_node(("Add",), become("Sub")),
    "operands swapped": on_node(("Sub", "Div", "Concat"), lambda node: node.input.reverse()),
    "padding on one side": on_node(
        ("Conv",), set_to("pads", lambda p: [0, 0, p[2] * 2, p[3] * 2]), is_padded
    ),
    "another pooling": on_node(("GlobalAveragePool",), become("GlobalMaxPool")),
    "ceil_mode switched": on_node(("MaxPool", "AveragePool"), set_to("ceil_mode", lambda old: int(not old))),
    "Softmax on another axis": on_node(("Softmax",), set_to("axis", lambda _: 1)),
    "another interpolation": on_node(("Resize",), set_to("mode", lambda _: "linear")),
    "HardSigmoid's slope": on_node(
        ("HardSigmoid",), set_to("alpha", lambda old: 0.2 if old < 0.19 else 1 / 6)
    ),
    "a scale doubled": on_quantizer(1, lambda scale: scale * 2),
    "a zero point lost": on_quantizer(2, np.zeros_like),
}
