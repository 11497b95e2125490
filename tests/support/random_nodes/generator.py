"""Register families of nodes, and draw a model from one."""

import math
import random
from typing import NamedTuple

import numpy as np
from onnx import ValueInfoProto, helper, numpy_helper

LAST_OPSET = 23
FAMILIES = {}


class Fed(NamedTuple):
    """An operand that is a model input. Any other is a weight."""

    value: np.ndarray


class NodeRandom(random.Random):
    """A random source for the parts of one node. Each family's function gets one, as `d`."""

    opset = LAST_OPSET

    def maybe(self, value, chance=0.5):
        """Return the value by chance, and otherwise None."""
        return value if self.random() < chance else None

    def since(self, opset, value):
        """Like `maybe`, for a setting that exists only from this opset on."""
        return self.maybe(value) if self.opset >= opset else None

    def ints(self, count, low, high):
        return [self.randint(low, high) for _ in range(count)]

    def shape(self, least=1, most=4):
        return [self.choice((0, *[1, 1, 2, 3, 4, 5, 6] * 3)) for _ in range(self.randint(least, most))]

    def axis(self, rank):
        return self.randrange(-rank, rank)

    def axes(self, rank, least=1):
        chosen = self.sample(range(rank), self.randint(least, rank))
        return [axis - self.choice((0, rank)) for axis in chosen]

    def node(self, op, *operands, outputs=1, moved=(), **attributes):
        """Describe a node. An attribute that is None is left out.

        `moved` gives an opset, and the attributes that became operands in it.
        """
        if moved and self.opset >= moved[0]:
            operands += tuple(attributes.pop(name) for name in moved[1:])
        return op, operands, outputs, {name: value for name, value in attributes.items() if value is not None}


def floats(*shape):
    return np.linspace(0.1, 1, math.prod(shape), dtype=np.float32).reshape(shape)


def fed(shape, dtype=np.float32):
    return Fed(floats(*shape).astype(dtype))


def family(first_opset=7):
    """Register a function that draws a node, for opsets from `first_opset` on."""

    def register(function):
        FAMILIES[function.__name__] = function, first_opset
        return function

    return register


def random_node(name, seed):
    """Return a model of one node, whose outputs are untyped, and its feeds. The symbol `n3` stands for 3."""
    function, first_opset = FAMILIES[name]
    rng = NodeRandom(f"{name}/{seed}")
    rng.opset = rng.randint(first_opset, LAST_OPSET)
    op, operands, outputs, attributes = function(rng)
    domain, _, op = op.rpartition(".")
    names = ["" if operand is None else f"in{at}" for at, operand in enumerate(operands)]
    while names and not names[-1]:
        names.pop()
    used = range(outputs) if isinstance(outputs, int) else outputs
    node = helper.make_node(
        op, names, [f"out{at}" * (at in used) for at in range(max(used) + 1)], domain=domain
    )
    for key, value in attributes.items():
        node.attribute.append(helper.make_attribute(key, value, attr_type=7 if value == [] else None))
    graph = helper.make_graph([node], "random", [], [ValueInfoProto(name=f"out{at}") for at in used])
    feeds, dynamic_share = {}, rng.choice((0, 0, 0.3, 1))
    for operand, tensor in zip(operands, names, strict=False):
        if isinstance(operand, Fed):
            feeds[tensor] = value = operand.value
            shape = [f"n{size}" if rng.random() < dynamic_share else size for size in value.shape]
            dtype = helper.np_dtype_to_tensor_dtype(value.dtype)
            graph.input.append(helper.make_tensor_value_info(tensor, dtype, rng.maybe(shape, 0.93)))
        elif operand is not None:
            value = np.asarray(operand, np.int64 if isinstance(operand, list | int) else None)
            graph.initializer.append(numpy_helper.from_array(value, tensor))
    opsets = {"": rng.opset} | (
        {domain: rng.randint(1, 4) if domain == "ai.onnx.ml" else 1} if domain else {}
    )
    imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
    return helper.make_model(graph, ir_version=10, opset_imports=imports), feeds
