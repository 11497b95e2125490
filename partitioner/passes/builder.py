"""A rewrite rule, and the builder through which it reads the graph and adds its nodes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial, reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir
from onnx import NodeProto, TensorProto, helper

from onnx_seam.graph import protos
from onnx_seam.graph.editing import rename_reads, unused_name
from onnx_seam.graph.encoding import inverse
from onnx_seam.graph.storage.model import StoredWeight, store
from onnx_seam.graph.tensors import Array, Shape, TensorSpec, numpy_dtype
from partitioner.opsets.steps import AXES_AS_INPUT
from partitioner.passes.context import RewriteContext
from partitioner.passes.edits import Edit
from partitioner.passes.shapes import around_dynamic, permuted, product, reshape_target

Value: TypeAlias = ir.Value
Node: TypeAlias = ir.Node
Replacements = Mapping[Value, Value]

FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
TO_THE_END = 2**63 - 1
ANY_OP = "*"
_MAX_CACHED_ELEMENTS = 4096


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

    def edit_at(self, context: RewriteContext, index: int) -> Edit | None:
        """Return the edit that the rule makes at a node, safe or not, or None if it does not match there."""
        builder = GraphBuilder(context, f"{context.typed.graph.writes[index][0]}/{self.name}")
        builder.is_exact = self.is_exact
        try:
            with np.errstate(all="ignore"):
                return builder.to_edit(self.name, self.replace(builder, context.nodes[index]))
        except NoMatch:
            return None

    def safe_edit_at(self, context: RewriteContext, index: int) -> Edit | None:
        """Return the edit that the rule makes at a node, or None if it does not match or is unsafe there."""
        edit = self.edit_at(context, index)
        return None if edit is None or context.why_unsafe(edit) else edit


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


def transpose_order(node: Node, rank: int) -> Sequence[int]:
    """Return a Transpose's `perm`, which by default reverses the axes."""
    return list(attribute(node, "perm", range(rank)[::-1]))


def operand(node: Node, position: int) -> Value | None:
    """Return a node's input, or None if that optional one is left out."""
    return node.inputs[position] if position < len(node.inputs) else None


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
        if (sizes := reshape_target(old, new)) is not None:
            return self.add("Reshape", x, self.constant(sizes))
        require(None not in old and 0 not in new and around_dynamic(old) == around_dynamic(new))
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


def known_size(size: int | str | None) -> int:
    """Return a size that the rule has to know."""
    if not isinstance(size, int) or size < 1:
        raise NoMatch
    return size
