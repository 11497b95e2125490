"""Build a profile from a TOML file, from Samsung ONE's config.json, or from `--ops`."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import onnx

from partitioner.common.errors import SeamError
from partitioner.common.notation import Settings, as_list, parse_size, split_list
from partitioner.common.textfiles import Table, read_json, read_toml
from partitioner.model.graph import Graph
from partitioner.model.tensors import parse_dtype
from partitioner.planning.devices.op_names import OpNames
from partitioner.planning.devices.profile import CPU, Device, Limit, Profile
from partitioner.planning.devices.runtimes import read_runtime

_DEVICE_KEYS = (
    *("provider", "backend"),
    *("ops", "deny", "domains", "dtypes", "max_rank", "static_shapes", "attributes"),
    *("constant_inputs", "max_opset", "max_size", "max_parts", "min_island", "pin", "times"),
)


def read_profile(path: Path, graph: Graph, asked: Collection[str]) -> Profile:
    """The devices in `asked` have a runtime to say what they run, so they need no list of ops."""
    if path.suffix.lower() == ".json":
        return _from_samsung(path, OpNames(graph))
    return _from_table(read_toml(path), OpNames(graph), asked)


def profile_from_ops(ops: Settings, graph: Graph) -> Profile:
    pairs = ops.items() if isinstance(ops, Mapping) else map(_split_ops, as_list(ops))
    devices: dict[str, dict[str, list[str]]] = {}
    for name, listed in pairs:
        entry = devices.setdefault(name.strip(), {"ops": []})
        entry["ops"] += split_list(listed) if isinstance(listed, str) else listed
    return _from_table(Table({"devices": devices}, "--ops"), OpNames(graph))


def profile_of_runtimes(asked: Collection[str], graph: Graph) -> Profile:
    devices: dict[str, dict[str, str]] = {name: {} for name in asked}
    return _from_table(Table({"devices": devices}, "--provider or --backend"), OpNames(graph), asked)


def _split_ops(item: str) -> tuple[str, str]:
    name, equals, listed = item.partition("=")
    if not equals or not split_list(listed):
        raise SeamError(f"--ops {item!r} needs a device and its ops", "Write it as --ops npu=Conv,Relu")
    return name, listed


def _from_table(root: Table, names: OpNames, asked: Collection[str] = ()) -> Profile:
    root.allow(("devices", "max_opset", "max_parts", "transfer"))
    listed = root.table("devices")
    if not listed.values:
        raise root.error("it describes no device", 'Start with [devices.npu] and ops = ["Conv", "Relu"].')
    devices: dict[str, Device] = {}
    for name in listed.values:
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,40}", name) or name.lower() in map(str.lower, devices):
            raise listed.error(
                f"{name!r} cannot name a device", "Use a distinct name of letters, digits, - and _."
            )
        key = CPU.name if name.lower() == CPU.name else name
        devices[key] = _device(key, listed.table(name).allow(_DEVICE_KEYS), names, name in asked)
    fallback = devices.pop(CPU.name, CPU)
    if max_opset := root.integer("max_opset", 1):
        fallback = replace(fallback, max_opset=min(max_opset, fallback.max_opset or max_opset))
    transfer = root.table("transfer").allow(("per_tensor", "per_mb"))
    return Profile(
        (*devices.values(), fallback),
        root.integer("max_parts", 1),
        transfer.number("per_tensor") or 0,
        transfer.number("per_mb") or 0,
    )


def _device(name: str, table: Table, names: OpNames, is_asked: bool) -> Device:
    ops, dtypes, domains = table.strings("ops"), table.strings("dtypes"), table.strings("domains")
    backend, provider = read_runtime(table)
    if ops is None and name != CPU.name and not (is_asked or backend or provider):
        raise table.error(
            "it has no ops",
            'List them, as in ops = ["Conv", "Relu"], allow all with ops = ["*"], or name its provider.',
        )
    size = table.get("max_size", (int, float, str), 'a size, such as "200MB"')
    try:
        max_size = None if size is None else parse_size(size)
        allowed_dtypes = None if dtypes is None else frozenset(map(parse_dtype, dtypes))
    except SeamError as error:
        raise table.error(error.cause, error.remedy) from error
    times, attributes = table.table("times"), table.table("attributes")
    constants = table.table("constant_inputs")
    return Device(
        name,
        ops=None if ops is None or "*" in map(str.strip, ops) else names.keys(ops, table),
        deny=names.keys(table.strings("deny") or (), table),
        domains=CPU.domains
        if domains is None and name == CPU.name
        else frozenset(names.domain(text, table) for text in domains or ()),
        dtypes=allowed_dtypes,
        max_rank=table.integer("max_rank"),
        static_shapes=table.flag("static_shapes"),
        attributes={
            names.type_of(op, attributes): _limits(names.type_of(op, attributes), attributes.table(op))
            for op in attributes.values
        },
        constant_inputs={
            names.type_of(op, constants): _positions(names.type_of(op, constants), op, constants)
            for op in constants.values
        },
        max_opset=table.integer("max_opset", 1),
        max_size=max_size,
        max_parts=table.integer("max_parts", 1),
        min_island=table.integer("min_island", 1) or 1,
        backend=backend,
        provider=provider,
        pins=tuple(table.strings("pin") or ()),
        times={
            op if op == "default" else names.type_of(op, times): times.number(op) or 0 for op in times.values
        },
    )


def _positions(op: str, key: str, table: Table) -> frozenset[int]:
    """Read an op's inputs, each given by its position or by the name that the standard has for it."""
    known = [item.name for item in onnx.defs.get_schema(op).inputs] if onnx.defs.has(op) else []
    is_open = not known or onnx.defs.get_schema(op).max_input > len(known)
    by_name = {name.lower(): at for at, name in enumerate(known)}
    positions = set()
    for item in table.get(key, list, "a list of inputs, such as [1]"):
        position = by_name.get(item.strip().lower(), item) if isinstance(item, str) else item
        if isinstance(item, str) and is_open and position == len(known) - 1:
            raise table.error(f"{item!r} stands for any number of {op}'s inputs", "Give their positions.")
        if type(position) is not int or position < 0 or (position >= len(known) and not is_open):
            named = f", or a name: {', '.join(known)}" if known else ""
            raise table.error(f"{op} has no input {item!r}", f"Give a position, counted from 0{named}.")
        positions.add(position)
    return frozenset(positions)


def _limits(op: str, table: Table) -> dict[str, Limit]:
    if onnx.defs.has(op):
        versions = [schema for schema in onnx.defs.get_all_schemas_with_history() if schema.name == op]
        table.allow(sorted({name for schema in versions for name in schema.attributes}))
    limits = {}
    for name in table.values:
        value = table.get(
            name, (int, float, str, list, Mapping), "a value, a list of values, or { min, max }"
        )
        if isinstance(value, Mapping):
            ends = table.table(name).allow(("min", "max"))
            limits[name] = Limit(ends.number("min", -1e30), ends.number("max", -1e30))
        else:
            limits[name] = Limit(among=tuple(value) if isinstance(value, list) else (value,))
    return limits


def _from_samsung(path: Path, names: OpNames) -> Profile:
    """Its CPU_supported_ops limits nothing here: the CPU is the fallback for every op."""
    values = read_json(path)
    root = Table(values if isinstance(values, dict) else {}, str(path))
    ops = root.strings("NPU_supported_ops")
    if ops is None:
        raise root.error("it has no NPU_supported_ops", "Give Samsung ONE's config.json, or a TOML profile.")
    timed = {entry.text("name") or "": entry for entry in root.tables("performance_data")}
    unknown = [op for op in dict.fromkeys([*ops, *timed]) if names.find(op) is None]

    warnings = [f"{path} lists {op!r}, which is not an ONNX op" for op in unknown]

    def times(key: str) -> dict[str, float]:
        found = {op: entry.number(key) for op, entry in timed.items() if op not in unknown}
        warnings.extend(f"{path} gives no {key} for {op}" for op, time in found.items() if time is None)
        return {op: time for op, time in found.items() if time is not None}

    limits = root.table("hardware_limits")
    max_size = int((limits.number("max_subgraph_size") or 0) * 1024) or None
    npu = {
        "ops": [op for op in ops if op not in unknown],
        "times": times("NPU_time"),
        "max_size": max_size,
        "max_parts": int(limits.number("max_subgraphs") or 0) or None,
    }
    cpu = {"times": times("CPU_time"), "max_size": max_size}
    profile = _from_table(Table({"devices": {"npu": npu, CPU.name: cpu}}, str(path)), names)
    return replace(profile, warnings=tuple(warnings), is_samsungs=True)
