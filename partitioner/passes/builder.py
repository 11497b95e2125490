"""What a rewrite rule works with: a read-only onnx-ir view of the graph, and a builder for its new nodes."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, partial, reduce
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np
import onnx_ir as ir
from onnx import NodeProto, TensorProto, helper

from onnx_seam.graph import protos
from onnx_seam.graph.editing import rename_reads, unused_name
from onnx_seam.graph.encoding import inverse
from onnx_seam.graph.storage.model import StoredWeight, store
from onnx_seam.graph.storage.scratch import Scratch
from onnx_seam.graph.tensors import Array, Shape, TensorSpec, numpy_dtype
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.messages import Message
from partitioner.opsets.steps import AXES_AS_INPUT
from partitioner.passes.continuity import Jumps, find_jumps
from partitioner.passes.edits import Dropped, Edit

Value: TypeAlias = ir.Value
Node: TypeAlias = ir.Node
Replacements = Mapping[Value, Value]

FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
TO_THE_END = 2**63 - 1
ANY_OP = "*"
_MAX_CACHED_ELEMENTS = 4096
_WINDOW_OPS = ("Conv", "ConvTranspose", "MaxPool", "AveragePool")
_KEEPING_IMAGES = """Add Sub Mul Div Pow Min Max Clip Abs Sqrt Erf Tanh Relu LeakyRelu PRelu Elu Gelu Mish
    Sigmoid Softplus HardSigmoid HardSwish BatchNormalization InstanceNormalization Concat Identity Cast
    Dropout QuantizeLinear DequantizeLinear""".split()


class NoMatch(Exception):
    """The rule does not apply here."""


def require(condition: object) -> None:
    """Give up on the rule unless the condition holds."""
    if not condition:
        raise NoMatch


class Rule(NamedTuple):
    """A named rewrite. `replace` is tried at each node of `op_types`, and maps old values to new ones.

    Unless it `is_exact`, it is taken to change last bits, and is used only where those do not matter.
    With `is_first_step`, it is also tried where a device takes its result only after a second rule.
    """

    name: str
    op_types: tuple[str, ...]  # as `op_name` spells them, or ANY_OP
    replace: Callable[[GraphBuilder, Node], Replacements]
    is_exact: bool = False
    is_first_step: bool = False

    def is_tried_at(self, op: str) -> bool:
        return op in self.op_types or ANY_OP in self.op_types


def op_name(node: Node | NodeProto) -> str:
    """Return a node's op, after its domain if that is not the standard one: `com.microsoft::Gelu`."""
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}::{node.op_type}"


def contrib(*op_types: str) -> tuple[str, ...]:
    """Return the names of some of onnxruntime's own ops."""
    return tuple(f"com.microsoft::{op_type}" for op_type in op_types)


def is_op(node: Node | None, *op_types: str) -> bool:
    return node is not None and node.op_type in op_types and not node.domain


def attribute(node: Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def operand(node: Node, position: int) -> Value | None:
    """Return a node's input, or None if that optional one is left out."""
    return node.inputs[position] if position < len(node.inputs) else None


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

    def _to_ir(self, node: NodeProto) -> Node:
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

    def try_rule(self, rule: Rule, index: int) -> Edit | None:
        """Return the edit that the rule makes at a node, or None if it does not match or is unsafe there."""
        edit = self.match_rule(rule, index)
        return None if edit is None or self.why_unsafe(edit) else edit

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
            if protos.is_op(node, *_WINDOW_OPS) or (reads_images and protos.is_op(node, *_KEEPING_IMAGES)):
                found.add(made)
        return found

    def match_rule(self, rule: Rule, index: int) -> Edit | None:
        """Return the edit that the rule makes at a node, safe or not, or None if it does not match there."""
        builder = GraphBuilder(self, f"{self.typed.graph.writes[index][0]}/{rule.name}")
        builder.is_exact = rule.is_exact
        try:
            with np.errstate(all="ignore"):
                return builder.to_edit(rule.name, rule.replace(builder, self.nodes[index]))
        except NoMatch:
            return None


@cache
def _compiled_pattern(pattern: Callable[..., Any]) -> Any:
    from onnxscript.rewriter.pattern import Pattern  # slow to import, and most models have no use for it

    return Pattern(pattern)


class GraphBuilder:
    """Reads the graph for one rule at one node, and collects the nodes and weights that the rule adds.

    Whatever a rule asks that cannot be answered raises NoMatch. Nodes are spelt in the model's opset.
    """

    def __init__(self, context: RewriteContext, stem: str) -> None:
        self.context, self._stem = context, stem
        self.is_exact = False  # a rule may set it, where its constants make it so
        self.nodes: list[NodeProto] = []
        self.weights: dict[str, Callable[[], StoredWeight]] = {}
        self._names: set[str] = set()
        self._auxiliary: frozenset[str] = frozenset()
        self._typed_like: dict[Value, Value] = {}  # for some new values, an old one of the same type

    # Reading the graph

    def match(self, pattern: Callable[..., Any], node: Node, *, after: str) -> Mapping[str, Any]:
        """Match one of onnxscript's patterns, which ends at `node`, and return its variables.

        `after` is the op that makes the node's first operand, which rules out most nodes at no cost.
        """
        require(is_op(node.inputs[0].producer(), after))
        model = self.context.model
        found = _compiled_pattern(pattern).match(model, model.graph, node, check_nodes_are_removable=False)
        require(found)
        return dict(found.bindings)

    def spec(self, value: Value) -> TensorSpec:
        return self.context.typed.types[self._typed_like.get(value, value).name]

    def proto(self, node: Node) -> NodeProto:
        """Return the node as the graph stores it, with all its attributes."""
        graph = self.context.typed.graph
        return graph.nodes[graph.producer[next(value.name for value in node.outputs if value.name)]]

    def shape(self, value: Value) -> Shape:
        shape = self.spec(value).shape
        if shape is None:
            raise NoMatch
        return shape

    def stored(self, value: Value | None) -> TensorProto | None:
        """Return the dense weight that a value is, or None if it is computed or can be overridden."""
        graph = self.context.typed.graph
        tensor = (
            graph.stored_weight(value.name) if value is not None and graph.is_constant(value.name) else None
        )
        return tensor if isinstance(tensor, TensorProto) else None

    def array(self, value: Value | None) -> Array:
        """Return a weight's values. A large one is mapped, not read."""
        tensor = self.stored(value)
        if value is None or tensor is None:
            raise NoMatch
        model, cached = self.context.typed.graph.model, self.context.small_weights
        if math.prod(tensor.dims) > _MAX_CACHED_ELEMENTS:
            return model.array(tensor)
        if value.name not in cached:
            cached[value.name] = np.array(model.array(tensor))
            cached[value.name].flags.writeable = False
        return cached[value.name]

    def number(self, value: Value | None) -> float:
        """Return the value of a weight that has one element."""
        array = self.array(value)
        require(array.size == 1)
        return float(array.reshape(()))

    def input_or_attribute(self, node: Node, position: int, name: str, default: Any = None) -> Any:
        """Read a list that is an operand in later opsets and an attribute in earlier ones."""
        value = operand(node, position)
        return attribute(node, name, default) if value is None else self.array(value).ravel().tolist()

    def softmax_axis(self, node: Node) -> int:
        """Return a Softmax's axis, counted from 0."""
        return int(attribute(node, "axis", -1 if self.context.opset >= 13 else 1)) % len(
            self.shape(node.outputs[0])
        )

    def weights_last(self, node: Node) -> list[Value]:
        """Return the operands of a commutative op, with any weight last."""
        return sorted(node.inputs, key=lambda value: self.stored(value) is not None)

    def may_be_empty(self, value: Value, shape: Shape, axes: Iterable[int]) -> bool:
        """Tell whether a tensor of this shape may be empty along any of the axes, as a list of boxes may."""
        is_image = self._typed_like.get(value, value).name in self.context.images
        return not all(product(shape[axis : axis + 1]) or (is_image and axis) for axis in axes)

    def has_one_reader(self, value: Value) -> bool:
        """Tell whether exactly one node reads a value, and nothing else needs it."""
        return len(value.consumers()) == 1 and value.name not in self.context.kept

    def is_needed(self, value: Value) -> bool:
        """Tell whether a node reads a value, or it must be kept."""
        return bool(value.uses()) or value.name in self.context.kept

    # Adding to it

    def shaped_like(self, new: Value, old: Value) -> Value:
        """Return a new value, and from now on answer questions on its shape as for an old one."""
        self._typed_like[new] = self._typed_like.get(old, old)
        return new

    def new_value(self, label: str) -> Value:
        """Return a value with an unused name."""
        name = unused_name(f"{self._stem}/{label}", self._names)
        while name in self.context.taken:
            name += "_"
        self._names.add(name)
        return ir.Value(name=name)

    def add(self, op_type: str, *inputs: Value | None, **attributes: Any) -> Value:
        """Add a node with one output, and return that output."""
        output = self.new_value(op_type)
        names = ["" if value is None else value.name for value in inputs]
        self.nodes.append(helper.make_node(op_type, names, [output.name], output.name, **attributes))
        return output

    def add_like(self, node: Node, inputs: Sequence[Value | None], **attributes: Any) -> Value:
        """Add a copy of a node, with other inputs and perhaps some other attributes."""
        own = {name: attribute(node, name) for name in node.attributes}
        return self.add(node.op_type, *inputs, domain=node.domain or None, **own | attributes)

    def add_copy(self, node: Node, copy: NodeProto) -> dict[Value, Value]:
        """Add a changed copy of a node's proto under new names. Return its outputs by the node's."""
        made = {value: self.new_value(node.op_type) for value in node.outputs if value.name}
        copy.output[:] = [made[value].name if value.name else "" for value in node.outputs]
        copy.name = protos.first_output(copy)
        self.nodes.append(copy)
        return made

    def weight(self, make: Callable[[], Any], dtype: int) -> Value:
        """Add a weight whose values are computed only if the edit is applied."""
        value, scratch = self.new_value("constant"), self.context.scratch
        self.weights[value.name] = cache(
            lambda: store(value.name, np.asarray(make()).astype(numpy_dtype(dtype), copy=False), scratch)
        )
        return value

    def constant(self, numbers: Any, dtype: int = TensorProto.INT64) -> Value:
        return self.weight(lambda: numbers, dtype)

    def add_with_axes(self, op_type: str, x: Value, axes: Sequence[int], **attributes: Any) -> Value:
        """Add an op that takes axes: a reduction, or Unsqueeze."""
        if self.context.opset < dict(AXES_AS_INPUT)[op_type]:
            return self.add(op_type, x, axes=list(axes), **attributes)
        return self.add(op_type, x, self.constant(list(axes)), **attributes)

    def slice(self, x: Value, axis: int, start: int, end: int, step: int = 1) -> Value:
        if self.context.opset < 10:
            require(step == 1)
            return self.add("Slice", x, starts=[start], ends=[end], axes=[axis])
        return self.add("Slice", x, *(self.constant([item]) for item in (start, end, axis, step)))

    def softmax(self, x: Value, axis: int, rank: int, op_type: str = "Softmax") -> Value:
        """Add a Softmax. Its axis counts from the end, so that raising the opset can tell a last one."""
        return self.add(op_type, x, axis=axis if self.context.opset < 11 else axis - rank)

    def pad(self, x: Value, before: Sequence[int], after: Sequence[int]) -> Value:
        """Add zeros at both ends of each axis."""
        pads = [*before, *after]
        if not any(pads):
            return x
        return (
            self.add("Pad", x, pads=pads)
            if self.context.opset < 11
            else self.add("Pad", x, self.constant(pads))
        )

    def clip(self, x: Value, low: float, high: float, dtype: int) -> Value:
        if self.context.opset < 11:
            return self.add("Clip", x, min=low, max=high)
        return self.add("Clip", x, self.constant(low, dtype), self.constant(high, dtype))

    def concat(self, pieces: Sequence[Value], axis: int) -> Value:
        return pieces[0] if len(pieces) == 1 else self.add("Concat", *pieces, axis=axis)

    def total(self, *terms: Value | None) -> Value:
        """Add up the terms that are not None, in order. There must be one."""
        return reduce(partial(self.add, "Add"), (term for term in terms if term is not None))

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        return x if list(order) == sorted(order) else self.add("Transpose", x, perm=list(order))

    def reshape(self, x: Value, old: Shape, new: Shape, *, always: bool = False) -> Value:
        """Reshape `x` from its shape `old` to `new`. Equal shapes get a node only with `always`.

        Dynamic sizes that no constant shape can express go to the front, where a Reshape copies them.
        """
        if old == new and None not in old and not always:
            return x
        if (sizes := _reshape_target(old, new)) is not None:
            return self.add("Reshape", x, self.constant(sizes))
        require(None not in old and 0 not in new and _around_dynamic(old) == _around_dynamic(new))
        before, after = (
            sorted(range(len(shape)), key=[isinstance(size, int) for size in shape].__getitem__)
            for shape in (old, new)
        )
        x = self.reshape(self.transpose(x, before), permuted(old, before), permuted(new, after))
        return self.transpose(x, inverse(tuple(after)))

    @contextmanager
    def auxiliary(self) -> Iterator[None]:
        """Let any device run the nodes added in the block, which only prepare something, such as a mask."""
        first = len(self.nodes)
        yield
        self._auxiliary |= {node.output[0] for node in self.nodes[first:]}

    def has_work(self) -> bool:
        """Tell whether any node has been added that is not auxiliary."""
        return len(self.nodes) > len(self._auxiliary)

    def to_edit(self, rule: str, replacements: Replacements) -> Edit:
        """Turn what the rule added into an Edit.

        A new value takes the name of the one that it replaces. One that was there before keeps its own.
        """
        made = {name for node in self.nodes for name in node.output}
        inherited_names = {new.name: old.name for old, new in replacements.items() if new.name in made}
        renamed = {old.name: new.name for old, new in replacements.items() if new.name not in made}
        require(
            self.context.kept.isdisjoint(renamed) and len(inherited_names) + len(renamed) == len(replacements)
        )
        for old in replacements:  # a node goes as a whole
            others = (value for value in old.producer().outputs if value not in replacements)
            require(not any(map(self.is_needed, others)))
        rename_reads(self.nodes, inherited_names)
        for node in self.nodes:
            node.output[:] = [inherited_names.get(name, name) for name in node.output]
        outputs = tuple(old.name for old in replacements)
        return Edit(
            rule,
            outputs,
            nodes=tuple(self.nodes),
            weights=self.weights,
            renamed=renamed,
            auxiliary=frozenset(inherited_names.get(name, name) for name in self._auxiliary),
            is_exact=self.is_exact,
        )


def _reshape_target(old: Shape, new: Shape) -> list[int] | None:
    """Return the constant shape of a Reshape, if it has one. Dynamic sizes that stay in place are 0.

    A lone one may be -1. Beside a size that may be 0, as any dynamic one may, -1 has no answer.
    """
    sizes = [size if isinstance(size, int) else -1 for size in new]
    for axis, (before, after) in enumerate(zip(old, new, strict=False)):
        if before != after or before is None:
            break
        sizes[axis] = max(sizes[axis], 0)
    return None if 0 in new or (-1 in sizes and count_dynamic(new) > 1) else sizes


def _around_dynamic(shape: Shape) -> list[int | str | None]:
    """Return the dynamic sizes in order, with the product of the fixed ones before, between and after."""
    found: list[int | str | None] = []
    fixed = 1
    for size in shape:
        found, fixed = (found, fixed * size) if isinstance(size, int) else ([*found, fixed, size], 1)
    return [*found, fixed]


def permuted(shape: Shape, order: Iterable[int]) -> Shape:
    return tuple(shape[axis] for axis in order)


def known_size(size: int | str | None) -> int:
    """Return a size that the rule has to know."""
    if not isinstance(size, int) or size < 1:
        raise NoMatch
    return size


def float_limits(dtype: int) -> Any:
    return ml_dtypes.finfo(numpy_dtype(dtype))  # type: ignore[no-untyped-call]


def product(sizes: Shape) -> int | None:
    """Multiply sizes, or return None if any of them is dynamic."""
    known = [size for size in sizes if isinstance(size, int)]
    return math.prod(known) if len(known) == len(sizes) else None


def count_dynamic(sizes: Shape) -> int:
    return sum(not isinstance(size, int) for size in sizes)


def merge_axes(*groups: Shape) -> Shape:
    """Return the shape that has one axis for each group of sizes. A lone axis keeps its symbol."""
    return tuple(group[0] if len(group) == 1 else product(group) for group in groups)
