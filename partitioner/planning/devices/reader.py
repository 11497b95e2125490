"""Build a profile from a TOML file, Samsung ONE's config.json, or `--ops` and `--precision`."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import onnx

from onnx_seam.backends.registry import capabilities_of, has_onnxruntime, is_built_in
from onnx_seam.graph import protos
from onnx_seam.graph.index import Graph
from onnx_seam.graph.tensors import parse_dtype
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import Kind, did_you_mean, quoted
from onnx_seam.util.notation import Settings, as_list, parse_size, split_list
from onnx_seam.util.textfiles import Table, read_json, read_toml
from partitioner.planning.devices.profile import ANY_DOMAIN, CPU, Device, Limit, OpKey, Profile
from partitioner.precision.formats import FP16, FP32, PER_CHANNEL_OPSET, PRECISIONS, W8A8, W8A16

_DEVICE_KEYS = (
    *("provider", "backend"),
    *("ops", "deny", "domains", "dtypes", "max_rank", "static_shapes", "attributes"),
    *("constant_inputs", "max_opset", "max_size", "max_parts", "min_island", "pin", "times"),
    *("precision", "pin_precision"),
)
_STANDARD_DOMAINS = ("ai.onnx", "ai.onnx.ml", "com.microsoft")
_PRECISION_HINTS = {"int8": W8A8, "uint8": W8A8, "int16": W8A16, "float16": FP16, "float32": FP32}
_WORD = re.compile(r"[\w.+-]*", re.ASCII)
_NAMES_A_FILE = re.compile(
    r"path|dir|file|folder|lib|package|config|cache|dump|prefix|\.(so|dll|dylib)\b", re.I
)


class ProfileWarning(Kind):
    """What is ignored in Samsung's config.json."""

    UNKNOWN_OP = "{path} lists {op!r}, which is not an ONNX op"
    MISSING_TIME = "{path} gives no {key} for {op}"


def read_profile(path: Path, graph: Graph, runtime_devices: Collection[str]) -> Profile:
    """Read a TOML profile, or Samsung's JSON.

    The devices in `runtime_devices` have a runtime to say what they run, so they need no list of ops.
    """
    if path.suffix.lower() == ".json":
        return _from_samsung(path, OpNames(graph))
    return _from_table(read_toml(path), OpNames(graph), runtime_devices)


def profile_from_ops(ops: Settings, graph: Graph) -> Profile:
    """Build the profile that `--ops npu=Conv,Relu` describes."""
    devices = {
        name: {"ops": listed} for name, listed in _lists_by_device(ops, "--ops", "npu=Conv,Relu").items()
    }
    return _from_table(Table({"devices": devices}, "--ops"), OpNames(graph))


def profile_of_runtimes(runtime_devices: Collection[str], graph: Graph) -> Profile:
    """Build a profile whose devices leave everything to their runtimes."""
    devices: dict[str, dict[str, str]] = {name: {} for name in runtime_devices}
    return _from_table(
        Table({"devices": devices}, "--provider or --backend"), OpNames(graph), runtime_devices
    )


def _lists_by_device(settings: Settings, flag: str, example: str) -> dict[str, list[str]]:
    """Read a flag whose values are spelt DEVICE=A,B."""
    pairs = (
        settings.items()
        if isinstance(settings, Mapping)
        else (each.partition("=")[::2] for each in as_list(settings))
    )
    found: dict[str, list[str]] = {}
    for name, listed in pairs:
        items = split_list(listed) if isinstance(listed, str) else list(listed)
        if not items and not isinstance(settings, Mapping):
            noun = "its ops" if flag == "--ops" else "its precisions"
            raise SeamError(f"{flag} {name!r} needs a device and {noun}", f"Write it as {flag} {example}")
        found.setdefault(name.strip(), []).extend(items)
    return found


def with_precisions(profile: Profile, precision: Settings) -> Profile:
    """Apply `--precision` to the profile, whose own `precision` it replaces."""
    lists = _lists_by_device(precision, "--precision", "npu=w8a8,w8a16,fp16")
    given = {_device_name(name): listed for name, listed in lists.items()}
    known = [device.name for device in profile.devices]
    for name in (name for name in given if name not in known):
        raise SeamError(
            f"--precision is set for {name!r}, which is not one of the devices",
            f"{did_you_mean(name, known)}The devices are {quoted(known)}. Describe another with --provider, "
            "--backend or --ops.",
        )
    devices = [
        replace(each, precisions=_read_precisions(given[each.name], Table({}, "--precision")))
        if each.name in given
        else each
        for each in profile.devices
    ]
    for device in devices:
        if device.quantizes and (device.max_opset or PER_CHANNEL_OPSET) < PER_CHANNEL_OPSET:
            raise SeamError(
                f"integer precisions need opset {PER_CHANNEL_OPSET}, which {device.name} does not have",
                "Raise its max_opset, or let its own tools quantise.",
            )
        for pinned in (each for each in device.precision_pins if each not in device.precisions):
            wanted = ",".join(sorted({*device.precisions, pinned}, key=PRECISIONS.index))
            raise SeamError(
                f"nodes of {device.name} are pinned to {pinned}, which is not among its precisions",
                f"Add it, as in --precision {device.name}={wanted}",
            )
    return replace(profile, devices=tuple(devices))


def _device_name(given: str) -> str:
    """The CPU may be spelt in any letter case."""
    return CPU.name if given.lower() == CPU.name else given


def _read_precisions(listed: Iterable[str], table: Table) -> tuple[str, ...]:
    found = tuple(dict.fromkeys(str(each).strip().lower() for each in listed))
    for name in (name for name in found or [""] if name not in PRECISIONS):
        hint = (
            f"Did you mean {_PRECISION_HINTS[name]!r}? "
            if name in _PRECISION_HINTS
            else did_you_mean(name, PRECISIONS)
        )
        raise table.error(f"unknown precision {name!r}", f"{hint}Choose from {', '.join(PRECISIONS)}.")
    if list(found) != (ordered := sorted(found, key=PRECISIONS.index)):
        raise table.error("the precisions are not in order", f"List the cheapest first: {','.join(ordered)}")
    return found


def _from_table(root: Table, names: OpNames, runtime_devices: Collection[str] = ()) -> Profile:
    """Build a profile from a table in the layout of the TOML file, and validate it."""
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
        key = _device_name(name)
        devices[key] = _read_device(
            key, listed.table(name).allow(_DEVICE_KEYS), names, name in runtime_devices
        )
    fallback, max_opset = devices.pop(CPU.name, CPU), root.integer("max_opset", 1)
    transfer = root.table("transfer").allow(("per_tensor", "per_mb"))
    return Profile(
        tuple(device.with_max_opset(max_opset) for device in (*devices.values(), fallback)),
        root.integer("max_parts", 1),
        transfer.number("per_tensor") or 0,
        transfer.number("per_mb") or 0,
    )


def _read_device(name: str, table: Table, names: OpNames, has_runtime: bool) -> Device:
    """Read one `[devices.NAME]` table."""
    ops, dtypes, domains = table.strings("ops"), table.strings("dtypes"), table.strings("domains")
    backend, provider = _read_runtime(table)
    if ops is None and name != CPU.name and not (has_runtime or backend or provider):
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
    constants, pinned = table.table("constant_inputs"), table.table("pin_precision").allow(PRECISIONS)
    precisions = table.strings("precision")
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
            names.type_of(op, attributes): _read_attribute_limits(
                names.type_of(op, attributes), attributes.table(op)
            )
            for op in attributes.values
        },
        constant_inputs={
            names.type_of(op, constants): _read_input_positions(names.type_of(op, constants), op, constants)
            for op in constants.values
        },
        max_opset=table.integer("max_opset", 1),
        max_size=max_size,
        max_parts=table.integer("max_parts", 1),
        min_island=table.integer("min_island", 1) or 1,
        backend=backend,
        provider=provider,
        pins=tuple(table.strings("pin") or ()),
        precisions=() if precisions is None else _read_precisions(split_list(",".join(precisions)), table),
        precision_pins={name: tuple(pinned.strings(name) or ()) for name in pinned.values},
        times={
            op if op == "default" else names.type_of(op, times): times.number(op) or 0 for op in times.values
        },
    )


def _read_runtime(table: Table) -> tuple[str | None, str | None]:
    """Read a device's backend and provider.

    A profile may come from a stranger, so they may name no code or file.
    """
    backend, provider = table.text("backend"), table.text("provider")
    remedy = "A profile may not load code or name files. If you trust it, give this with"
    if backend is not None and ":" not in backend:
        try:
            capabilities_of(backend)
        except SeamError as error:  # a slip, and no attempt to load code
            raise table.error(error.cause, error.remedy) from None
    if backend is not None and not is_built_in(backend):
        raise table.error(f"its backend {backend!r} is not a built-in one", f"{remedy} --backend DEVICE=...")
    for word in re.split(r"[:,=]", provider or ""):
        if not _WORD.fullmatch(word.strip()) or _NAMES_A_FILE.search(word):
            raise table.error(
                f"its provider may name a file, with {word!r}", f"{remedy} --provider DEVICE=..."
            )
    return backend, provider


def _read_input_positions(op: str, key: str, table: Table) -> frozenset[int]:
    """Read an op's inputs, each given by its position or by the name that the standard has for it."""
    known = [item.name for item in onnx.defs.get_schema(op).inputs] if onnx.defs.has(op) else []
    is_variadic = not known or onnx.defs.get_schema(op).max_input > len(known)
    by_name = {name.lower(): at for at, name in enumerate(known)}
    positions = set()
    for item in table.get(key, list, "a list of inputs, such as [1]"):
        position = by_name.get(item.strip().lower(), item) if isinstance(item, str) else item
        if isinstance(item, str) and is_variadic and position == len(known) - 1:
            raise table.error(f"{item!r} stands for any number of {op}'s inputs", "Give their positions.")
        if type(position) is not int or position < 0 or (position >= len(known) and not is_variadic):
            named = f", or a name: {', '.join(known)}" if known else ""
            raise table.error(f"{op} has no input {item!r}", f"Give a position, counted from 0{named}.")
        positions.add(position)
    return frozenset(positions)


def _read_attribute_limits(op: str, table: Table) -> dict[str, Limit]:
    """Read the limits on one op's attributes."""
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
    """Read Samsung ONE's config.json as a profile with one accelerator, npu.

    Its CPU_supported_ops limits nothing here: the CPU is the fallback for every op.
    """
    values = read_json(path)
    root = Table(values if isinstance(values, dict) else {}, str(path))
    ops = root.strings("NPU_supported_ops")
    if ops is None:
        raise root.error("it has no NPU_supported_ops", "Give Samsung ONE's config.json, or a TOML profile.")
    timed = {entry.text("name") or "": entry for entry in root.tables("performance_data")}
    unknown = [op for op in dict.fromkeys([*ops, *timed]) if names.find(op) is None]

    warnings = [ProfileWarning.UNKNOWN_OP(path=str(path), op=op) for op in unknown]

    def times(key: str) -> dict[str, float]:
        found = {op: entry.number(key) for op, entry in timed.items() if op not in unknown}
        warnings.extend(
            ProfileWarning.MISSING_TIME(path=str(path), key=key, op=op)
            for op, time in found.items()
            if time is None
        )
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
    return replace(profile, warnings=tuple(warnings), is_samsung=True)


class OpNames:
    """Resolves op names, in any letter case, against the standard, the model and onnxruntime."""

    def __init__(self, graph: Graph) -> None:
        schemas = onnx.defs.get_all_schemas()
        self._standard = {schema.name for schema in schemas if not schema.domain}
        used = {node.op_type for node in protos.all_nodes(graph.model.proto)}
        self._names = {name.lower(): name for name in (*sorted(used), *(schema.name for schema in schemas))}
        self._domains = {*_STANDARD_DOMAINS, *protos.opsets_of(graph.model.proto)}
        self._exact = used | self._standard

    def find(self, text: str) -> str | None:
        """Return the op's proper spelling, or None if it is unknown."""
        text = text.strip()
        if text.lower() not in self._names and has_onnxruntime():
            from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

            self._names = {
                schema.name.lower(): schema.name for schema in get_all_operator_schema()
            } | self._names
        return text if text in self._exact else self._names.get(text.lower())

    def name(self, text: str, table: Table) -> str:
        """Return the op's proper spelling, or raise an error about `table`."""
        name = self.find(text)
        if name is None:
            remedy = "Write a custom op with its domain: my.domain::MyOp"
            raise table.error(f"unknown op {text!r}", did_you_mean(text, self._names.values()) + remedy)
        return name

    def type_of(self, text: str, table: Table) -> str:
        """Read an op that is the key of a table. Those go by op type, in whatever domain."""
        return next(op for _, op in self.keys([text], table))

    def domain(self, text: str, table: Table) -> str:
        """Read the name of a domain.

        Any domain may be a vendor's own, so only a near miss of a known one is refused.
        """
        text = text.strip()
        if text not in self._domains and (
            near := difflib.get_close_matches(text, sorted(self._domains), 1, 0.9)
        ):
            raise table.error(f"unknown domain {text!r}", f"Did you mean {near[0]!r}?")
        return "" if text == "ai.onnx" else text

    def keys(self, texts: Iterable[str], table: Table) -> frozenset[OpKey]:
        """Read a list of ops, each perhaps with its domain, as in `com.microsoft::Gelu`."""
        keys = set()
        for text in texts:
            domain, _, op = text.strip().replace("::", ".").rpartition(".")
            if domain:
                op = self.name(op, table) if domain in _STANDARD_DOMAINS else self.find(op) or op
                keys.add((self.domain(domain, table), op))
            else:
                op = self.name(op, table)
                keys.add(("" if op in self._standard else ANY_DOMAIN, op))
        return frozenset(keys)
