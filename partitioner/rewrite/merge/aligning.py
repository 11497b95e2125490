"""Make the parts agree on what a model has only one of: its opsets and its functions."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import FunctionProto, ModelProto, helper

from partitioner.common.errors import SeamError
from partitioner.model import protos
from partitioner.model.graph import Graph
from partitioner.model.storage.stored import Model
from partitioner.rewrite.opsets import CannotRaise, op_version, raised
from partitioner.runtime.backend import BackendChoice
from partitioner.shapes.inference import infer_types


def align(models: Sequence[Model], choice: BackendChoice) -> tuple[ModelProto, list[str]]:
    """Change the models in place. Return a model with all that they share but no graph, and notes."""
    opsets, notes = _common_opsets(models), []
    for model in models:
        notes += _raise_opsets(model, opsets, choice)
    shell = protos.copied_without(models[0].proto, "graph", "functions", "opset_import", "training_info")
    shell.ir_version = max(model.proto.ir_version for model in models)
    shell.opset_import.extend(helper.make_opsetid(*item) for item in opsets.items())
    functions: dict[protos.FunctionKey, FunctionProto] = {}
    for model in models:
        _rename_clashing_functions(model.proto, functions)
        functions |= protos.function_table(model.proto)
        keys = {entry.key for entry in shell.metadata_props}
        shell.metadata_props.extend(entry for entry in model.proto.metadata_props if entry.key not in keys)
    shell.functions.extend(functions.values())
    return shell, notes


def _common_opsets(models: Sequence[Model]) -> dict[str, int]:
    """Take the newest that is in use, as converters declare domains that they never use."""
    declared: dict[str, int] = {}
    used: dict[str, int] = {}
    for model in models:
        domains = set(map(protos.domain_of, protos.all_nodes(model.proto)))
        for domain, version in protos.opsets_of(model.proto).items():
            declared.setdefault(domain, version)
            if domain in domains:
                used[domain] = max(version, used.get(domain, 0))
    return declared | used


def _raise_opsets(model: Model, opsets: dict[str, int], choice: BackendChoice) -> list[str]:
    own, notes = protos.opsets_of(model.proto), []
    for domain in dict.fromkeys(map(protos.domain_of, protos.all_nodes(model.proto))):
        if domain not in own or own[domain] == opsets[domain]:
            continue
        old, new = own[domain], opsets[domain]
        try:
            if domain:
                _require_same_ops(model.proto, domain, old, new)
            else:
                raised(model.proto, new, infer_types(Graph(model), choice=choice))
        except CannotRaise as error:
            raise SeamError(
                f"{model.name} has the {domain or 'ONNX'} opset {old}, and cannot be raised to "
                f"the {new} of another part: {error}",
                "Export or convert the parts with one opset.",
            ) from error
        notes.append(f"The {domain or 'ONNX'} opset of {model.name} was raised from {old} to {new}.")
    return notes


def _require_same_ops(proto: ModelProto, domain: str, old: int, new: int) -> None:
    """onnx converts only its main domain, so another's opset can rise only if no op in use has changed."""
    for op_type in (node.op_type for node in protos.all_nodes(proto) if node.domain == domain):
        if op_version(op_type, old, domain) != op_version(op_type, new, domain):
            raise CannotRaise(f"{op_type} differs between the two")


def _rename_clashing_functions(proto: ModelProto, taken: dict[protos.FunctionKey, FunctionProto]) -> None:
    """Renaming a function changes those that call it, which may then clash in their turn."""
    while True:
        own = protos.function_table(proto)
        key = next((key for key, function in own.items() if taken.get(key, function) != function), None)
        if key is None:
            return
        own[key].name = protos.unused_name(key[1], {name for _, name, _ in (*taken, *own)})
        for node in protos.all_nodes(proto):
            if protos.function_key(node) == key:
                node.op_type = own[key].name
