"""A read-only onnx-ir view of a graph, with the facts about its tensors that rewrite rules ask for."""

from __future__ import annotations

from collections.abc import Collection
from functools import cached_property

import onnx_ir as ir
from onnx import NodeProto, helper

from onnx_seam.graph import protos
from onnx_seam.graph.storage.scratch import Scratch
from onnx_seam.graph.tensors import Array
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.messages import Message
from partitioner.passes.continuity import Jumps, find_jumps
from partitioner.passes.edits import Dropped, Edit
from partitioner.passes.shapes import count_dynamic, product

_WINDOW_OPS = ("Conv", "ConvTranspose", "MaxPool", "AveragePool")
_IMAGE_PRESERVING = """Add Sub Mul Div Pow Min Max Clip Abs Sqrt Erf Tanh Relu LeakyRelu PRelu Elu Gelu Mish
    Sigmoid Softplus HardSigmoid HardSwish BatchNormalization InstanceNormalization Concat Identity Cast
    Dropout QuantizeLinear DequantizeLinear""".split()


class RewriteContext:
    """A read-only view of the main graph, shared by all the rules that are tried on it.

    What makes a `protected` tensor must stay as it is. The tensors in `kept` must keep their names.
    """

    def __init__(self, typed: TypedGraph, protected: Collection[str], scratch: Scratch) -> None:
        self.typed, self.kept, self.scratch = typed, {*protected, *typed.graph.outputs}, scratch
        graph = typed.graph
        self.protected_nodes = {graph.producer[name] for name in protected if name in graph.producer}
        self.opset = protos.opset_of(graph.model.proto)
        self.taken = protos.all_names(graph.model.proto)
        self.values = {name: ir.Value(name=name) for name in (*graph.inputs, *graph.weights, *graph.producer)}
        self.nodes = {index: self._to_ir(graph.nodes[index]) for index in graph.live}
        self.small_weights: dict[str, Array] = {}  # rules that expand arithmetic read the same ones often
        view = ir.Graph([], [], nodes=self.nodes.values())
        self.model = ir.Model(view, ir_version=graph.model.proto.ir_version)

    def _to_ir(self, node: NodeProto) -> ir.Node:
        """Convert a node to onnx-ir.

        What bodies capture counts as an input. Weights in attributes stay where they are.
        """
        captured = [name for name in protos.reads(node) if name not in node.input]
        plain = (
            a for a in node.attribute if a.type in (a.INT, a.INTS, a.FLOAT, a.FLOATS, a.STRING, a.STRINGS)
        )
        return ir.Node(
            protos.domain_of(node),
            node.op_type,
            [self.values.get(name) for name in (*node.input, *captured)],
            [ir.Attr(a.name, ir.AttributeType(a.type), helper.get_attribute_value(a)) for a in plain],
            outputs=[self.values[name] if name else ir.Value(name="") for name in node.output],
        )

    def why_unsafe(self, edit: Edit) -> Message | None:
        """Say why the last bits that an edit changes may matter, if they may."""
        for name in () if edit.is_exact else edit.outputs:
            if node := self.jumps.get(name):
                return Dropped.MAY_JUMP(op=node.op_type)
        return None

    @cached_property
    def jumps(self) -> Jumps:
        return find_jumps(self.typed.graph, self.typed.types)

    @cached_property
    def images(self) -> set[str]:
        """The tensors that can be empty only in their first axis, such as images and feature maps."""
        graph, types = self.typed.graph, self.typed.types
        found = {name for name, spec in types.items() if spec.shape is not None and product(spec.shape[1:])}
        for name, spec in self.typed.input_types.items():
            # A cache has four axes too, but only its length is dynamic, and that starts at 0.
            shape = spec.shape or ()
            has_channels = len(shape) == 4 and (isinstance(shape[1], int) or shape[3] in (1, 3, 4))
            if has_channels and count_dynamic(shape[1:]) == 2:
                found.add(name)
        for index in graph.live:
            node, made = graph.nodes[index], graph.writes[index][0]
            rank = len(types[made].shape or ())
            operands = (name for name in graph.reads[index] if not graph.is_constant(name))
            reads_images = all(name in found and len(types[name].shape or ()) == rank for name in operands)
            if protos.is_op(node, *_WINDOW_OPS) or (reads_images and protos.is_op(node, *_IMAGE_PRESERVING)):
                found.add(made)
        return found
