"""Lower a graph's nodes to an older opset one by one, so that one which cannot be lowered stops no other."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, defs, helper, numpy_helper

from onnx_seam.graph import protos
from onnx_seam.graph.editing import (
    bound_nodes,
    claim_name,
    remove_named,
    rename_reads,
    rename_tensors,
    replace_nodes,
    without_dead_nodes,
)
from onnx_seam.graph.index import Graph
from onnx_seam.graph.protos import op_version
from onnx_seam.graph.tensors import TensorSpec, numpy_dtype
from onnx_seam.shapes.context import TensorInfo
from onnx_seam.shapes.inference import InferredTypes, InnerNode
from onnx_seam.shapes.op_schemas import default_of, with_parameters
from partitioner.opsets.decompositions import DECOMPOSITIONS
from partitioner.opsets.downgrades import DOWNGRADES, WIDER_INTEGERS
from partitioner.opsets.rewriter import ADDED_OPSET, NodeRewriter, Scope
from partitioner.opsets.steps import (
    OpsetError,
    constants_of,
    constants_of_body,
    declare_opset,
    is_checked,
    used_tensors,
)

_LOWEST_OPSET = 11
# In a wider dtype, with the result cast back, these give the same values.
_WIDENABLE = frozenset("Add Sub Mul Div CumSum IsInf MaxPool Pad ReduceMax ReduceMin".split())
_EXACT_IN_FLOAT32 = (TensorProto.INT8, TensorProto.UINT8, TensorProto.FLOAT16)
_FIRST_IR_WITH_FUNCTIONS, _FIRST_IR_WITH_OVERLOADS, _FIRST_IR_WITH_PLAIN_WEIGHTS = 8, 10, 4
_LAST_DTYPE_OF_IR = {4: TensorProto.BFLOAT16, 9: TensorProto.FLOAT8E5M2FNUZ, 10: TensorProto.INT4}


class Lowered(NamedTuple):
    """The nodes that stand for one node in an older opset."""

    nodes: list[NodeProto]
    inner: list[InnerNode]  # what runs in their bodies and functions
    constants: frozenset[str] = frozenset()  # the new tensors that depend on no input


class Lowering:
    """One graph in one older opset. Each node is lowered when it is first asked for, and only once."""

    def __init__(self, graph: Graph, types: InferredTypes, opset: int) -> None:
        self.opset, self._graph, self._inner_nodes = opset, graph, types.inner_nodes
        proto = graph.model.proto
        self.source_opset = protos.opsets_of(proto)[""]
        constants = {
            name: numpy_helper.from_array(value.astype(numpy_dtype(types[name].dtype)))
            for name, value in types.constant_values.items()
            if name in graph.producer
        }
        constants.update(item for item in constants_of(proto.graph) if item[0] not in graph.defaults)
        self.types = dict(types)
        """The graph's types, and those of the tensors that lowering has added."""
        self._scope = Scope(protos.all_names(proto), used_tensors(proto), self.types, constants)
        self._results: dict[int, Lowered | None] = {}
        self.origins: dict[str, int] = {}
        """For each tensor that lowering has added, the node that it is a step of."""

    def lowered(self, index: int) -> Lowered | None:
        """Return what replaces a node, or None if it stays as it is. Raises OpsetError if neither will do."""
        if index not in self._results:
            node = self._graph.nodes[index]
            walker = _Walker(self._graph, self.opset, self._inner_nodes.get(protos.first_output(node), ()))
            nodes = without_dead_nodes(walker.lower(node, self.source_opset, self._scope), node.output)
            constants: set[str] = set()
            for each in nodes:
                is_fixed = (name in constants or self._graph.is_constant(name) for name in protos.reads(each))
                if all(is_fixed) and not protos.is_random(each):
                    constants.update(each.output)
            self.origins.update((name, index) for each in nodes for name in each.output)
            self._results[index] = (
                None if nodes == [node] else Lowered(nodes, walker.inner, frozenset(constants))
            )
        return self._results[index]

    def is_decomposed(self, index: int) -> bool:
        """Tell whether a node becomes other ops, or gains some beside its own."""
        lowered, own = self.lowered(index), self._graph.op_types[index]
        return lowered is not None and any(node.op_type not in (own, "Constant") for node in lowered.nodes)

    def apply(self, proto: ModelProto) -> None:
        """Lower, in place, a model that was sliced out of the graph."""
        used, nodes = used_tensors(proto), []
        for node in proto.graph.node:
            lowered = self.lowered(self._graph.producer[protos.first_output(node)])
            nodes += lowered.nodes if lowered else [node]
        # What only gave a value that is now an attribute goes too.
        unread = (name for node in proto.graph.node for name in node.output if name not in used)
        kept = [*(value.name for value in proto.graph.output), *unread]
        replace_nodes(proto.graph, without_dead_nodes(nodes, kept))
        domains = {domain: v for f in proto.functions for domain, v in protos.opsets_of(f).items()}
        called = protos.called_functions(proto.graph.node, self._graph.functions)
        del proto.functions[:]
        proto.functions.extend(called.values())
        lost = used - used_tensors(proto) - self._graph.defaults.keys()
        for items in (proto.graph.initializer, proto.graph.input):  # before IR 4, weights are inputs too
            remove_named(items, lost & self._graph.weights.keys())
        remove_named(proto.graph.value_info, lost)
        self._set_versions(proto, domains | protos.opsets_of(proto))

    def _set_versions(self, proto: ModelProto, domains: dict[str, int]) -> None:
        """Declare the opset, and an IR version of its age. A toolchain refuses a newer one, even unused."""
        in_use = {"", *map(protos.domain_of, protos.all_nodes(proto))}
        del proto.opset_import[:]
        proto.opset_import.extend(helper.make_opsetid(*item) for item in domains.items() if item[0] in in_use)
        declare_opset(proto, self.opset)
        names = protos.defined_names(proto.graph)
        dtypes = [self.types[name].leaf.dtype for name in names if name in self.types]
        dtype = max([*dtypes, *(tensor.data_type for tensor, _ in protos.all_tensors(proto))], default=0)
        needed = [
            _FIRST_IR_WITH_PLAIN_WEIGHTS,
            helper.find_min_ir_version_for(proto.opset_import[:], ignore_unknown=True),
            next((ir for ir, last in _LAST_DTYPE_OF_IR.items() if dtype <= last), proto.ir_version),
            *(_FIRST_IR_WITH_OVERLOADS if f.overload else _FIRST_IR_WITH_FUNCTIONS for f in proto.functions),
        ]
        proto.ir_version = min(proto.ir_version, max(needed))


class _Walker:
    """Lowers one node of the main graph, with its bodies and the functions that it calls."""

    def __init__(self, graph: Graph, opset: int, inner_nodes: Iterable[InnerNode]) -> None:
        self._functions, self._opset = graph.functions, opset
        self.inner: list[InnerNode] = []
        found: dict[str, set[TensorSpec]] = {}
        for name, info in (item for inner in inner_nodes for item in inner.infos.items()):
            found.setdefault(name, set()).add(info.spec)
        # A name that several bodies give to different tensors is typed again in each.
        self._inner_types = {name: specs.pop() for name, specs in found.items() if len(specs) == 1}

    def lower(self, node: NodeProto, opset: int, scope: Scope) -> list[NodeProto]:
        """Return the nodes that stand for one of `opset`."""
        scope.add_outputs(node, opset)
        if function := self._functions.get(protos.function_key(node)):
            return self._lower_call(node, function, opset, scope)
        if any(protos.bodies(node)):
            node = protos.copied(node)
            for body in protos.bodies(node):
                self._lower_body(body, opset, scope)
        if protos.domain_of(node):
            return [node]
        nodes: list[NodeProto] = []
        is_converted = op_version(node.op_type, opset) > self._opset
        while (version := op_version(node.op_type, opset)) > self._opset:
            step = NodeRewriter(scope, node, version)
            _step_down(step)
            nodes += self._lower_added(step)
            if step.is_replaced:
                return nodes
            node, opset = step.node, version - 1
        return [*nodes, *(self._with_allowed_types(node, scope) if is_converted else [node])]

    def _lower_added(self, step: NodeRewriter) -> list[NodeProto]:
        added = without_dead_nodes(step.added, [*step.node.input, *step.node.output])
        return [each for node in added for each in self.lower(node, ADDED_OPSET, step.scope)]

    def _with_allowed_types(self, node: NodeProto, scope: Scope) -> list[NodeProto]:
        """Return the node, between Casts if the older op lacks its dtype."""
        schema = defs.get_schema(node.op_type, self._opset)
        if (why := _type_error(node, schema, scope)) is None:
            return [node]
        step = NodeRewriter(scope, node, self._opset)
        narrow = step.spec(step.input(0)).dtype
        wider = [WIDER_INTEGERS[narrow]] if narrow in WIDER_INTEGERS else []
        wider += [TensorProto.FLOAT] if narrow in _EXACT_IN_FLOAT32 else []
        wide = next((d for d in wider if TensorSpec(d).onnx_type() in schema.inputs[0].types), None)
        if wide is None or node.op_type not in _WIDENABLE:
            raise OpsetError(why)
        for at, name in enumerate(node.input):
            if name and schema.inputs[at].type_str == schema.inputs[0].type_str:
                step.set_input(at, step.cast(name, wide))
        after = []
        if schema.outputs[0].type_str == schema.inputs[0].type_str:
            made = step.node.output[0] = claim_name(f"{node.output[0]}/{node.op_type}", scope.taken)
            scope.types[made] = step.spec(node.output[0])._replace(dtype=wide)
            after = self.lower(
                helper.make_node("Cast", [made], node.output[:1], to=narrow), ADDED_OPSET, scope
            )
        return [*self._lower_added(step), step.node, *after]

    def _lower_body(self, body: GraphProto, opset: int, outer: Scope) -> None:
        local = protos.defined_names(body)
        types = {value.name: TensorSpec.from_proto(value.type).without_shape() for value in body.input}
        types |= {name: self._inner_types[name] for name in local if name in self._inner_types}
        own = constants_of_body(body)
        types |= {name: TensorSpec(tensor.data_type, tuple(tensor.dims)) for name, tensor in own.items()}
        # A name of the body's own hides an outer one.
        types |= {name: TensorSpec() for name in local - types.keys() if name in outer.types}
        constants = {name: tensor for name, tensor in outer.constants.items() if name not in local}
        scope = replace(outer, types=ChainMap(types, outer.types), constants=constants | own)
        nodes = [each for node in body.node for each in self.lower(node, opset, scope)]
        if nodes != body.node[:]:
            read = {name for node in nodes for name in protos.reads(node)} | {v.name for v in body.output}
            replace_nodes(body, (n for n in nodes if n.op_type != "Constant" or n.output[0] in read))
        self._record(body.node, scope)

    def _lower_call(
        self, call: NodeProto, function: FunctionProto, opset: int, scope: Scope
    ) -> list[NodeProto]:
        """Keep a call if its function needs no change. Otherwise inline it, as each call may need another."""
        opset, nodes = protos.opsets_of(function).get("", opset), _inlined(call, function, scope.taken)
        scope.used.update(used_tensors(ModelProto(graph=GraphProto(node=nodes))))
        lowered = [each for node in nodes for each in self.lower(node, opset, scope)]
        may_differ = any(
            op_version(node.op_type, opset) > self._opset
            and any(item.ref_attr_name for item in node.attribute)
            for node in protos.nested_nodes(function.node)
        )
        if may_differ or lowered != nodes:
            return lowered
        self._record(nodes, scope)
        return [call]

    def _record(self, nodes: Iterable[NodeProto], scope: Scope) -> None:
        for node in nodes:
            names = filter(None, (*node.input, *node.output))
            infos = {
                n: TensorInfo(scope.types.get(n, TensorSpec()), None, n in scope.constants) for n in names
            }
            self.inner.append(InnerNode(protos.copied(node), infos))


def _step_down(step: NodeRewriter) -> None:
    """Take a node to the version of its op before `step.version`, or replace it by older ops."""
    op_type, version = step.node.op_type, step.version
    step.require(version > _LOWEST_OPSET, f"nothing is lowered beyond opset {_LOWEST_OPSET}")
    if decompose := DECOMPOSITIONS.get((op_type, version)):
        decompose(step)
        return
    step.require(op_version(op_type, version - 1), f"it is new in opset {version}, and has no decomposition")
    step.require(is_checked(op_type, version), f"it changes in opset {version}, and no conversion is tested")
    if convert := DOWNGRADES.get((op_type, version)):
        convert(step)
    if step.is_replaced:
        return
    new, old = (defs.get_schema(op_type, each) for each in (version, version - 1))
    for name in [item.name for item in step.node.attribute if item.name not in old.attributes]:
        is_default = (default := default_of(new, name)) is not None and step.pop(name) == default
        step.require(is_default, f"its attribute {name} needs opset {version}")
    for at, name in enumerate(step.node.input[old.max_input :], old.max_input):
        step.require(not name, f"its input {new.inputs[at].name} needs opset {version}")
    del step.node.input[old.max_input :]
    step.require(
        len(step.node.input) >= old.min_input, f"it leaves out an input, which needs opset {version}"
    )


def _type_error(node: NodeProto, schema: Any, scope: Scope) -> str | None:
    """Say which of a node's types a schema does not allow, if any."""
    bound: dict[str, TensorSpec] = {}
    for name, parameter in (
        *with_parameters(node.input, schema.inputs),
        *with_parameters(node.output, schema.outputs),
    ):
        if not (spec := scope.types.get(name, TensorSpec())).is_typed:
            continue
        if spec.onnx_type() not in parameter.types:
            return f"{node.op_type} does not take {spec.type_name()} there"
        first = bound.setdefault(parameter.type_str, spec) if parameter.is_homogeneous else spec
        if first.type_name() != spec.type_name():
            return f"{node.op_type} does not mix {first.type_name()} and {spec.type_name()} there"
    return None


def _inlined(call: NodeProto, function: FunctionProto, taken: set[str]) -> list[NodeProto]:
    """Return a function's nodes as they would stand in place of a call, with new names for their tensors."""
    body, stem = GraphProto(node=bound_nodes(call, function)), protos.first_output(call)
    renamed = {
        name: claim_name(f"{stem}/{name}", taken) for node in body.node for name in node.output if name
    }
    copies = []
    for formal, actual in zip(function.output, call.output, strict=False):
        if actual and formal in renamed and renamed[formal] not in call.output:
            renamed[formal] = actual
        elif actual:
            copies.append(helper.make_node("Identity", [formal], [actual]))
    for node in protos.nested_nodes(body.node):
        node.name = node.name and f"{stem}/{node.name}"
        for inner in protos.bodies(node):
            local = sorted(protos.defined_names(inner) - {""})
            rename_tensors(inner, {name: claim_name(f"{stem}/{name}", taken) for name in local})
    renamed |= dict(zip(function.input, call.input, strict=False))
    rename_tensors(body, renamed)
    rename_reads(copies, renamed)
    return [*body.node, *copies]
