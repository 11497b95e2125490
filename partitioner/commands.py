"""Carry out each command, and print its result."""

from __future__ import annotations

import logging
import textwrap
from collections import Counter
from collections.abc import Callable
from typing import Any

import partitioner
from onnx_seam.backends.registry import default_choice
from onnx_seam.chain import manifest
from onnx_seam.chain.specialization import fix_values
from onnx_seam.cli.terminal import progress_shown, say, shortened, table, warn
from onnx_seam.graph.index import Graph
from onnx_seam.graph.storage.reader import load_model
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.messages import command_line, counted
from onnx_seam.util.notation import format_shape, format_size
from onnx_seam.util.option_groups import BackendOptions, SizeOptions
from partitioner.options import SplitOptions
from partitioner.planning.request import read_request

logger = logging.getLogger(__name__)
_MOST_PARTS_SHOWN = 24
_REASON_WIDTH = 76  # a compiler's own words can run on


def split(json: bool = False, **options: Any) -> None:
    result = _carried_out(partitioner.partition, options, json)
    if not json:
        folder, is_dry_run = options.get("output", "parts"), options.get("dry_run", False)
        print_split(result, options["model"], folder, is_dry_run=is_dry_run)


def extract(json: bool = False, **options: Any) -> None:
    result = _carried_out(partitioner.extract, options, json)
    if not json:
        print_model(result, options["output"])


def merge(json: bool = False, **options: Any) -> None:
    result = _carried_out(partitioner.merge, options, json)
    if json:
        return
    print_model(result, options["output"])
    values = [word for item in result.values for word in ("--value", f"{item.name}={item.value}")]
    say(f"Next: {command_line('verify', result.source.name or 'SOURCE', options['output'], *values)}")


def inspect(model: str, json: bool = False, find: str | None = None, **options: Any) -> None:
    from partitioner.api import inspection  # late, as the other commands do not need it

    sizes = SizeOptions(options.get("shape"), options.get("dim"))
    split = SplitOptions(ops=options.get("ops"), devices=options.get("devices"))
    running = BackendOptions(
        options.get("backend"), options.get("provider"), custom_ops=options.get("custom_ops")
    )
    logger.info("Reading %s and inferring its types", model)
    typed = TypedGraph.of(Graph(load_model(model)), sizes, default_choice(options.get("custom_ops")))
    typed = fix_values(typed, options.get("value"))
    spell: inspection.Spell = str if json else inspection.briefly
    facts = inspection.overview(typed, spell) if find is None else inspection.find(typed, find, spell)
    facts["advice"] = inspection.advice(typed)
    if split.ops or split.devices or running.backend or running.provider:
        request = read_request(split, typed.graph, running)
        with request.compilers_running(), progress_shown():
            facts |= inspection.coverage(typed, request)
    if json:
        print(manifest.to_json(facts), end="")
    else:
        print_inspection(facts, find)


def _carried_out(
    work: Callable[..., manifest.Manifest], options: dict[str, Any], json: bool
) -> manifest.Manifest:
    with progress_shown():
        result = work(**options)
    warn(result.warnings)
    if json:
        print(manifest.to_json(result.to_dict()), end="")
    return result


def print_split(result: manifest.Manifest, model: str, folder: str, *, is_dry_run: bool) -> None:
    _print_parts(result)
    _print_optimizations(result)
    if result.fallbacks:
        say()
        _print_fallbacks([(item.reason, item.nodes) for item in result.fallbacks], 6)
    say()
    if shares := [f"{device} {_percent(share)}" for device, share in result.compute_shares.items()]:
        say(f"Share of the compute: {', '.join(shares)}.")
    for note in result.notes:
        say(note)
    devices = Counter(part.device for part in result.parts)
    summary = counted(len(result.parts), "part")
    if len(devices) > 1:
        summary += f" ({', '.join(f'{count} {device}' for device, count in devices.items())})"
    if (bound := result.parts_lower_bound) is not None:
        summary += ", the fewest possible" if bound >= len(result.parts) else f"; the lower bound is {bound}"
    if is_dry_run:
        say(f"Dry run: nothing was written. The plan has {summary}.", "bold")
    else:
        say(f"Wrote {folder}: {summary}.", "bold")
        say(f"Next: {command_line('verify', model, folder, *result.verify_flags)}")


def print_model(result: manifest.Manifest, file: str) -> None:
    (part,) = result.parts
    sides = (("input", part.inputs), ("output", part.outputs))
    table(("", "tensor", "type"), [(side, t.name, _type(t)) for side, tensors in sides for t in tensors])
    _print_optimizations(result)
    say()
    for note in result.notes:
        say(note)
    say(f"Wrote {file}: {counted(part.nodes, 'node')}, {format_size(part.bytes)}.", "bold")


def print_inspection(facts: dict[str, Any], find: str | None) -> None:
    if find is None:
        _print_overview(facts)
    elif facts["matches"]:
        table(("tensor", "type", "node", "op"), [list(match.values()) for match in facts["matches"]])
    else:
        say(f"No tensor or node matches {find!r}.")
    for line in ["", *facts["advice"]] if facts["advice"] else ():
        say(line)
    if "devices" in facts:
        _print_coverage(facts)


def _type(tensor: manifest.Tensor) -> str:
    return tensor.dtype + format_shape(tensor.shape)


def _size(count: int) -> str:
    return format_size(count) if count else "-"


def _percent(share: float) -> str:
    """Never round to all or nothing."""
    return "<0.1%" if 0 < share < 0.001 else ">99.9%" if 0.999 < share < 1 else f"{share:.1%}"


def _print_parts(result: manifest.Manifest) -> None:
    own_inputs = {tensor.name for tensor in result.inputs}
    is_brief = len(result.parts) > 8
    rows: list[tuple[object, ...]] = []
    any_dynamic = False
    for part in result.parts[:_MOST_PARTS_SHOWN]:
        shapes = [tensor.shape for tensor in part.inputs if tensor.name not in own_inputs]
        is_dynamic = any(
            shape is None or not all(isinstance(size, int) for size in shape) for shape in shapes
        )
        any_dynamic |= is_dynamic
        sides = [
            len(side) if is_brief else shortened([t.name for t in side], 3)
            for side in (part.inputs, part.outputs)
        ]
        crossing = _size(part.crossing_bytes) + ("+" if is_dynamic else "")
        rows.append(
            (part.file, part.nodes, format_size(part.bytes), *sides, crossing, _size(part.duplicated_bytes))
        )
    align = ">" if is_brief else ""
    table(("part", ">nodes", ">size", f"{align}inputs", f"{align}outputs", ">crossing", ">duplicated"), rows)
    if len(result.parts) > len(rows):
        say(f"and {len(result.parts) - len(rows)} more, listed in the manifest", "dim")
    if any_dynamic:
        say("+ with every dynamic size at 1", "dim")


def _print_optimizations(result: manifest.Manifest) -> None:
    named = [("whole model", result.optimization), *((part.file, part.optimization) for part in result.parts)]
    records = [(name, record) for name, record in named if record is not None]
    if not records:
        return
    rows = [
        (
            name,
            f"{record.nodes_before} -> {record.nodes_after}",
            f"{format_size(record.bytes_before)} -> {format_size(record.bytes_after)}",
            "optimised" if record.applied else f"kept as it was: {record.reason}",
        )
        for name, record in records
    ]
    say()
    table(
        (f"{records[0][1].tool} {records[0][1].version}", ">nodes", ">size", "result"),
        rows[:_MOST_PARTS_SHOWN],
    )
    if len(rows) > _MOST_PARTS_SHOWN:
        applied = sum(record.applied for _, record in records)
        say(f"and {len(rows) - _MOST_PARTS_SHOWN} more; {applied} of {len(rows)} were optimised", "dim")


def _print_fallbacks(fallbacks: list[tuple[str, list[str]]], most: int) -> None:
    table(
        (">nodes", "fell back because", "such as"),
        [
            (len(nodes), textwrap.wrap(why, _REASON_WIDTH, break_long_words=False), nodes[0])
            for why, nodes in fallbacks[:most]
        ],
    )
    if len(fallbacks) > most:
        say(f"and {counted(len(fallbacks) - most, 'more reason')}; --json lists them all", "dim")


def _crossing_types(point: dict[str, Any]) -> list[str]:
    """The cut's own comes first, since a long list is shortened."""
    crossing = point["crossing"]
    return [crossing[name] for name in sorted(crossing, key=lambda name: name != point["cut"])]


def _print_overview(facts: dict[str, Any]) -> None:
    opsets = ", ".join(f"{domain} {version}".strip() for domain, version in facts["opsets"].items())
    nodes, weights = counted(facts["nodes"], "node"), format_size(facts["weight_bytes"])
    say(f"{facts['model']}: {nodes}, {weights} of weights, IR {facts['ir_version']}, opset {opsets}", "bold")
    say()
    table(
        ("", "tensor", "type"),
        [(side[:-1], *item) for side in ("inputs", "outputs") for item in facts[side].items()],
    )
    say()
    table(
        ("op", ">count", ">weights"),
        [(op["op"], op["count"], _size(op["weight_bytes"])) for op in facts["ops"]],
    )
    say()
    rows = [
        (
            point["cut"],
            _size(point["weight_bytes_before"]),
            _size(point["weight_bytes_after"]),
            shortened(_crossing_types(point), 3),
        )
        for point in facts["cut_points"]
    ]
    if rows:
        table(("best cut points", ">weights before", ">after", "what crosses"), rows)
    else:
        say("There is no place to cut this model.")


def _print_coverage(facts: dict[str, Any]) -> None:
    nodes, compute = (max(1, sum(row[key] for row in facts["devices"])) for key in ("nodes", "compute"))
    rows = [
        (
            row["device"],
            row["parts"],
            f"{row['nodes']} ({row['nodes'] / nodes:.0%})",
            _percent(row["compute"] / compute),
            _size(row["weight_bytes"]),
        )
        for row in facts["devices"]
    ]
    say()
    table(("device", ">parts", ">nodes", ">compute", ">weights"), rows)
    if facts["fallbacks"]:
        say()
        _print_fallbacks([(item["reason"], item["nodes"]) for item in facts["fallbacks"]], 40)
    for note in ["", *facts["notes"]] if facts["notes"] else ():
        say(note)
    warn(facts["warnings"])
