"""Decide whether a device can run a node, and say why not."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from onnx import NodeProto, TensorProto

from onnx_seam.graph import protos
from onnx_seam.graph.index import Graph
from onnx_seam.graph.ops import QUANTIZE
from onnx_seam.graph.qdq import absorbed_nodes, find_groups, quantized_edges
from onnx_seam.graph.storage.model import Model
from onnx_seam.graph.tensors import TensorSpec, dtype_name
from onnx_seam.shapes.context import TensorInfo
from onnx_seam.shapes.inference import InferredTypes, InnerNode
from onnx_seam.shapes.op_schemas import WINDOW_DEFAULTS, default_of, schema_of
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import Message, did_you_mean
from onnx_seam.util.notation import matches
from partitioner.opsets.lowering import Lowered, Lowering
from partitioner.opsets.steps import OpsetError
from partitioner.planning.devices.precisions import Precisions
from partitioner.planning.devices.profile import ANY_DOMAIN, CPU, Device, OpKey, Profile, Rejection
from partitioner.precision.recipe import Recipe


class OperatorSupport:
    """Says which devices can run each node of a graph, by the profile's rules and by what compiles showed."""

    def __init__(
        self, graph: Graph, types: InferredTypes, profile: Profile, recipe: Recipe | None = None
    ) -> None:
        """Without a `recipe`, every node stays in the precision that it has."""
        self.graph, self.types, self.profile = graph, types, profile
        self.groups = find_groups(graph)
        """The nodes of each quantised group, by the op that leads it."""
        self._opsets = protos.opsets_of(graph.model.proto)
        self._reasons: dict[str, dict[int, Message | None]] = {device.name: {} for device in profile.devices}
        self.refused: dict[str, dict[int, Message]] = {device.name: {} for device in profile.devices}
        """By device, the nodes that compiling or running plans has ruled out."""
        self.fusion_groups: list[list[int]] = []
        """Nodes that a compiler takes only together."""
        self._runs_everything = {device.name for device in profile.devices if device == CPU}
        self.grouped = {member for group in self.groups.values() for member in group}
        self._absorbed = absorbed_nodes(graph, self.groups)
        self._quantized_edges = quantized_edges(graph, self.groups)
        self._lowerings: dict[int, Lowering] = {}
        self.precisions = Precisions(recipe, profile, self._matching, self._keeps_its_op) if recipe else None
        self.refusals = 0
        """How often `refuse` has changed anything."""

    def precision(self, device: str, index: int) -> str | None:
        return self.precisions.of(device, index) if self.precisions else None

    def assignment(self, device: str, nodes: Iterable[int]) -> tuple[tuple[int, str], ...]:
        """Return the precision that each of these nodes now has on a device, if it has one."""
        return self.precisions.assignment(device, nodes) if self.precisions else ()

    def lower(self, device: str, assignment: Iterable[tuple[int, str]], model: Model) -> Model:
        """Take a slice of the graph to a device's opset, and its nodes to their precisions."""
        if lowering := self.lowering(device):
            lowering.apply(model.proto)
        return self.precisions.lower(device, dict(assignment), model) if self.precisions else model

    def refuse(self, device: str, index: int, reason: Message, precision: str | None) -> None:
        """Rule a node out of a precision on a device; and out of the device, if it has no wider one."""
        self.refusals += 1
        if self.precisions and precision and self.precisions.wider(device, index, precision):
            self.precisions.rule_out(device, index, precision, reason)
        else:
            self.refused[device][index] = reason

    def lowering(self, device: str) -> Lowering | None:
        """Return the graph in the device's opset, or None if the device takes the graph's own."""
        limit = self.profile[device].max_opset
        if limit is None or limit >= self._opsets.get("", 0):
            return None
        if limit not in self._lowerings:
            self._lowerings[limit] = Lowering(self.graph, self.types, limit)
        return self._lowerings[limit]

    def rejection(self, device: str, index: int, *, in_group: bool = True) -> Message | None:
        """Return why the device cannot run the node, or None if it can.

        The (de)quantisation in a group needs no listing, unless it is wanted for something else.
        """
        if device in self._runs_everything:
            return None
        if index in self.refused[device]:
            return self.refused[device][index]
        node = self.graph.nodes[index]
        is_fused = index in self._absorbed or (index in self.grouped and node.op_type == QUANTIZE)
        if in_group and is_fused and self._keeps_its_op(device, index):
            is_denied = _is_among(node, self.profile[device].deny)
            return Rejection.DENIED(op=node.op_type) if is_denied else None
        known = self._reasons[device]
        if index not in known:
            known[index] = next(self._rejections(self.profile[device], index), None)
            if self.precisions and (why := self.precisions.rejection(device, index)):
                known[index] = known[index] or Rejection.NO_PRECISION(why=why)
        return known[index]

    def can_be_lowered(self, device: str, index: int) -> bool:
        """Tell whether a node can be written in the device's opset, whatever its other rules say."""
        try:
            if lowering := self.lowering(device):
                lowering.lowered(index)
        except OpsetError:
            return False
        return True

    def _keeps_its_op(self, device: str, index: int) -> bool:
        lowering = self.lowering(device)
        return lowering is None or (self.can_be_lowered(device, index) and not lowering.is_decomposed(index))

    def with_profile(self, profile: Profile) -> OperatorSupport:
        """Return the support under other rules for the same devices, sharing what their compilers said."""
        other = OperatorSupport(self.graph, self.types, profile)
        other.refused, other.fusion_groups = self.refused, self.fusion_groups
        other._lowerings, other.precisions = self._lowerings, self.precisions
        return other

    def pins(self) -> dict[int, str]:
        """Return the device of each pinned node. A pin matches a node's name or one of its outputs."""
        graph = self.graph
        pinned: dict[int, str] = {}
        for device in self.profile.devices:
            for pattern in device.all_pins:
                found = self._matching(device.name, pattern)
                for index in sorted(at for at in found if graph.nodes[at].op_type != "Constant"):
                    if pinned.setdefault(index, device.name) != device.name:
                        raise SeamError(
                            f"{graph.label(index)!r} is pinned to both {pinned[index]} and {device.name}",
                            "Narrow one of the pins.",
                        )
        return pinned

    def _matching(self, device: str, pattern: str) -> set[int]:
        graph = self.graph
        names = (
            (index, name) for index in graph.live for name in (graph.nodes[index].name, *graph.writes[index])
        )
        if found := {index for index, name in names if matches(name, pattern)}:
            return found
        suggestion = did_you_mean(pattern, (node.name for node in graph.nodes))
        raise SeamError(
            f"the pin {pattern!r} of {device} matches no node", suggestion + graph.listing_hint("*")
        )

    def _rejections(self, device: Device, index: int) -> Iterator[Message]:
        """Yield each rule of the profile that the node breaks, as it is in the device's opset."""
        node, lowering = self.graph.nodes[index], self.lowering(device.name)
        try:
            lowered = lowering.lowered(index) if lowering else None
        except OpsetError as error:
            yield Rejection.OPSET(op=node.op_type, opset=device.max_opset, why=str(error))
            return
        if lowering is None or lowered is None:
            inner = self.types.inner_nodes.get(protos.first_output(node), [])
            yield from self._node_rejections(device, index, Lowered([node], inner), self.types)
            return
        if node.op_type != "Constant" and _is_among(node, device.deny, frozenset([ANY_DOMAIN])):
            yield Rejection.DENIED(op=node.op_type)
        for reason in self._node_rejections(device, index, lowered, lowering.types):
            is_own = not lowering.is_decomposed(index)
            yield (
                reason
                if is_own
                else Rejection.ONCE_LOWERED(op=node.op_type, opset=lowering.opset, reason=reason)
            )

    def _node_rejections(
        self, device: Device, index: int, form: Lowered, types: Mapping[str, TensorSpec]
    ) -> Iterator[Message]:
        """Yield each rule that is broken by the nodes which stand for one, or by those in their bodies."""
        graph, outer = self.graph, self.graph.nodes[index]
        edges = self._quantized_edges if index in self.grouped else {}

        def is_constant(name: str) -> bool:
            return name in form.constants or graph.is_constant(name)

        for node in form.nodes:
            if node.op_type == "Constant":
                if device.denies_constants and protos.constant_tensor(node) is None:
                    yield Rejection.DENIED(op="Constant")  # any other becomes an initializer
                continue
            yield from self._op_rejections(device, node, types)
            yield from _input_rejections(device, node, is_constant)
            # Weights and settings are exempt, except from a node that exists to work on them.
            names = (
                [*node.input[:1], *node.output]
                if is_constant(protos.first_output(node))
                else [n for n in (*node.input, *node.output) if not is_constant(n)]
            )
            for name in filter(None, names):
                yield from _tensor_rejections(device, types[edges.get(name, name)])
        is_listed = device.ops is not None and _is_among(outer, device.ops, device.domains)
        if is_listed and protos.function_key(outer) in graph.functions and form.nodes == [outer]:
            return  # a device that lists a function by name runs it whole
        for inner in form.inner:
            for reason in self._body_rejections(device, inner):
                yield Rejection.IN_BODY(op=outer.op_type, reason=reason)

    def _body_rejections(self, device: Device, inner: InnerNode) -> Iterator[Message]:
        """Yield each rule that a node inside a body or a function breaks."""
        if inner.node.op_type == "Constant":
            if device.denies_constants:
                yield Rejection.DENIED(op="Constant")
            return
        types = {name: info.spec for name, info in inner.infos.items()}
        yield from self._op_rejections(device, inner.node, types)
        yield from _input_rejections(
            device, inner.node, lambda name: inner.infos.get(name, TensorInfo()).is_weight
        )
        for info in inner.infos.values():
            if not info.is_weight:
                yield from _tensor_rejections(device, info.spec)

    def _op_rejections(
        self, device: Device, node: NodeProto, types: Mapping[str, TensorSpec]
    ) -> Iterator[Message]:
        """Yield each rule on ops, domains and attributes that the node breaks."""
        domain = protos.domain_of(node)
        name = f"{domain}::{node.op_type}" if domain else node.op_type
        if _is_among(node, device.deny, frozenset([ANY_DOMAIN])):
            yield Rejection.DENIED(op=name)
        is_function = protos.function_key(node) in self.graph.functions
        if device.ops is not None:
            if not _is_among(node, device.ops, device.domains):
                yield Rejection.NOT_LISTED(op=name)
        elif domain and not is_function and not device.domains & {domain, ANY_DOMAIN}:
            yield Rejection.DOMAIN(domain=domain)
        for key, limit in device.attributes.get(node.op_type, {}).items():
            value = self._attribute(node, key, types)
            items = value if isinstance(value, list | tuple) else [value]
            items = [item.decode() if isinstance(item, bytes) else item for item in items]
            if value is not None and not all(map(limit.allows, items)):
                shown = ",".join(map(str, items))
                yield Rejection.ATTRIBUTE(op=node.op_type, attribute=key, value=shown, limit=limit)

    def _attribute(self, node: NodeProto, name: str, types: Mapping[str, TensorSpec]) -> Any:
        """Return an attribute's value, including one that the node leaves to its default or its weight."""
        if (value := protos.attribute(node, name)) is not None:
            return value
        if name == "kernel_shape" and len(node.input) > 1:
            weight = node.input[3 if node.op_type == "QLinearConv" else 1]
            return (types.get(weight, TensorSpec()).shape or ())[2:] or "unknown"
        schema = schema_of(node, self._opsets)
        default = None if schema is None else default_of(schema, name)
        return WINDOW_DEFAULTS.get(name) if default is None else default


def _is_among(node: NodeProto, keys: frozenset[OpKey], domains: frozenset[str] = frozenset()) -> bool:
    """Tell whether a list of ops has the node's. A standard name also counts in `domains`."""
    domain = protos.domain_of(node)
    if (domain, node.op_type) in keys or (ANY_DOMAIN, node.op_type) in keys:
        return True
    return ("", node.op_type) in keys and (domain in domains or ANY_DOMAIN in domains)


def _input_rejections(
    device: Device, node: NodeProto, is_constant: Callable[[str], bool]
) -> Iterator[Message]:
    """Yield a rejection for each input that the device needs to be constant, and that is not."""
    for position, name in enumerate(node.input if node.op_type in device.constant_inputs else ()):
        if name and position in device.constant_inputs[node.op_type] and not is_constant(name):
            yield Rejection.NOT_CONSTANT(position=position, op=node.op_type)


def _tensor_rejections(device: Device, spec: TensorSpec) -> Iterator[Message]:
    """Yield each rule on dtypes, ranks and static shapes that a tensor breaks."""
    leaf = spec.leaf
    is_converted = bool(device.precisions) and leaf.dtype == TensorProto.FLOAT
    if device.dtypes is not None and leaf.dtype not in device.dtypes and not is_converted:
        yield Rejection.DTYPE(dtype=dtype_name(leaf.dtype))
    if device.max_rank is not None and (leaf.shape is None or len(leaf.shape) > device.max_rank):
        rank = "unknown" if leaf.shape is None else len(leaf.shape)
        yield Rejection.RANK(rank=rank, limit=device.max_rank)
    if device.static_shapes and not spec.is_static:
        yield Rejection.DYNAMIC()
