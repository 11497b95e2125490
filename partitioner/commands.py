"""Carry out `partition` and its commands `extract`, `merge` and `inspect`, and print their results."""

from __future__ import annotations

import logging
import os
import textwrap
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import partitioner
from onnx_seam.backends.registry import default_choice
from onnx_seam.chain import manifest
from onnx_seam.chain.specialization import fix_values
from onnx_seam.cli.terminal import print_line, print_table, print_warnings, show_progress, truncate_lines
from onnx_seam.graph.index import Graph
from onnx_seam.graph.storage.reader import load_model
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.messages import command_line, counted
from onnx_seam.util.notation import format_shape, format_share, format_size
from onnx_seam.util.option_groups import BackendOptions, SizeOptions
from onnx_seam.util.options import arguments_of_groups
from onnx_seam.util.paths import from_utf8
from onnx_seam.util.textfiles import to_json
from partitioner.options import SplitOptions
from partitioner.planning.request import read_request

logger = logging.getLogger(__name__)
_MAX_PARTS_SHOWN, _MAX_REASONS_SHOWN = 24, 6
_REASON_WIDTH = 76  # a compiler's own words can run on


def split(json: bool = False, **options: Any) -> None:
    """Split a model, and print the parts as tables or as JSON."""
    result = _run(partitioner.partition, options, json)
    if not json:
        folder, is_dry_run = options.get("output", "parts"), options.get("dry_run", False)
        _print_split(result, options["model"], folder, is_dry_run=is_dry_run)


def extract(json: bool = False, **options: Any) -> None:
    """Save a subgraph as a model, and print its inputs and outputs."""
    result = _run(partitioner.extract, options, json)
    if not json:
        _print_model(result, options["output"])


def merge(json: bool = False, **options: Any) -> None:
    """Join parts into one model, and print its inputs and outputs and the command that verifies it."""
    result = _run(partitioner.merge, options, json)
    if json:
        return
    _print_model(result, options["output"])
    source = _find_source(result.source.name, options["parts"], options["output"])
    if source is None and result.source.name:
        print_line(f"Below, replace SOURCE by the path of the original {result.source.name}.")
    flags = [word for item in result.values for word in ("--value", f"{item.name}={item.value}")]
    flags += arguments_of_groups([BackendOptions(custom_ops=options.get("custom_ops"))])
    print_line(f"Next: {command_line('verify', source or 'SOURCE', options['output'], *flags)}")


def inspect(model: str, json: bool = False, find: str | None = None, **options: Any) -> None:
    """Print a model's overview or the names that match `find`, and the coverage of any device given."""
    from partitioner.api import inspection  # late, as the other commands do not need it

    sizes = SizeOptions(options.get("shape"), options.get("dim"))
    placement = SplitOptions(ops=options.get("ops"), devices=options.get("devices"))
    backends = BackendOptions(
        options.get("backend"),
        options.get("provider"),
        custom_ops=options.get("custom_ops"),
        python=options.get("python"),
    )
    logger.info("Reading %s and inferring its types", model)
    typed = TypedGraph.of(Graph(load_model(model)), sizes, default_choice(options.get("custom_ops")))
    typed = fix_values(typed, options.get("value"))
    format_type: inspection.TypeFormatter = str if json else inspection.format_type_briefly
    facts = (
        inspection.overview(typed, format_type) if find is None else inspection.find(typed, find, format_type)
    )
    facts["advice"] = inspection.advice(typed)
    if placement.ops or placement.devices or backends.backend or backends.provider or backends.python:
        request = read_request(placement, typed.graph, backends)
        with request.compilers_running() as request, show_progress():
            facts |= inspection.coverage(typed, request)
    if json:
        print(to_json(facts), end="")
    else:
        _print_inspection(facts, find)


def _run(work: Callable[..., manifest.Manifest], options: dict[str, Any], json: bool) -> manifest.Manifest:
    """Call an API function, showing progress; then print its warnings and, with `json`, its manifest."""
    with show_progress():
        result = work(**options)
    print_warnings(result.warnings)
    if json:
        print(to_json(result.to_dict()), end="")
    return result


def _find_source(name: str, parts: str, merged: str) -> str | None:
    """Look for the source in this folder and beside the parts, as a manifest records only its file's name."""
    places = (os.path.normpath(os.path.join(folder, from_utf8(name))) for folder in ("", f"{parts}/.."))
    return next(
        (path for path in places if os.path.isfile(path) and not os.path.samefile(path, merged)), None
    )


def _print_split(result: manifest.Manifest, model: str, folder: str, *, is_dry_run: bool) -> None:
    """Print the summary of a split: its parts, fallbacks and notes, and the command that verifies it."""
    _print_parts(result)
    _print_optimizations(result)
    if result.fallbacks:
        _print_fallbacks([(item.reason, item.nodes) for item in result.fallbacks], _MAX_REASONS_SHOWN)
    if result.precision_search and result.precision_search.raised:
        _print_raised(result.precision_search.raised)
    print_line()
    if result.compute_shares:
        print_line(f"Share of the compute: {_format_shares(result.compute_shares)}.")
    for device, shares in result.precision_shares.items():
        print_line(f"Multiply-accumulates on {device}: {_format_shares(shares)}.")
    for note in result.notes:
        print_line(note)
    devices = Counter(part.device for part in result.parts)
    summary = counted(len(result.parts), "part")
    if len(devices) > 1:
        summary += f" ({', '.join(f'{count} {device}' for device, count in devices.items())})"
    if (bound := result.parts_lower_bound) is not None:
        summary += ", the fewest possible" if bound >= len(result.parts) else f"; the lower bound is {bound}"
    if is_dry_run:
        print_line(f"Dry run: nothing was written. The plan has {summary}.", "bold")
    else:
        print_line(f"Wrote {folder}: {summary}.", "bold")
        print_line(f"Next: {command_line('verify', model, folder, *result.verify_flags)}")


def _print_model(result: manifest.Manifest, file: str) -> None:
    """Print the summary of one model that `extract` or `merge` wrote."""
    (part,) = result.parts
    sides = (("input", part.inputs), ("output", part.outputs))
    print_table(
        ("", "tensor", "type"), [(side, t.name, _format_type(t)) for side, tensors in sides for t in tensors]
    )
    _print_optimizations(result)
    print_line()
    for note in result.notes:
        print_line(note)
    print_line(f"Wrote {file}: {counted(part.nodes, 'node')}, {format_size(part.bytes)}.", "bold")


def _print_inspection(facts: dict[str, Any], find: str | None) -> None:
    """Print what `inspect` found, as tables."""
    if find is None:
        _print_overview(facts)
    elif facts["matches"]:
        print_table(("tensor", "type", "node", "op"), [list(match.values()) for match in facts["matches"]])
    else:
        print_line(f"No tensor or node matches {find!r}.")
    for line in ["", *facts["advice"]] if facts["advice"] else ():
        print_line(line)
    if "devices" in facts:
        _print_coverage(facts)


def _print_parts(result: manifest.Manifest) -> None:
    """Print a row for each part: its size, its inputs and outputs, and the bytes that cross into it."""
    own_inputs = {tensor.name for tensor in result.inputs}
    is_brief = len(result.parts) > 8
    rows: list[tuple[object, ...]] = []
    any_dynamic = False
    for part in result.parts[:_MAX_PARTS_SHOWN]:
        shapes = [tensor.shape for tensor in part.inputs if tensor.name not in own_inputs]
        is_dynamic = any(
            shape is None or not all(isinstance(size, int) for size in shape) for shape in shapes
        )
        any_dynamic |= is_dynamic
        sides = [
            len(side) if is_brief else truncate_lines([t.name for t in side], 3)
            for side in (part.inputs, part.outputs)
        ]
        crossing = _format_bytes(part.crossing_bytes) + ("+" if is_dynamic else "")
        rows.append(
            (
                part.file,
                part.nodes,
                format_size(part.bytes),
                *sides,
                crossing,
                _format_bytes(part.duplicated_bytes),
            )
        )
    align = ">" if is_brief else ""
    print_table(
        ("part", ">nodes", ">size", f"{align}inputs", f"{align}outputs", ">crossing", ">duplicated"), rows
    )
    if len(result.parts) > len(rows):
        print_line(f"and {len(result.parts) - len(rows)} more, listed in the manifest", "dim")
    if any_dynamic:
        print_line("+ with every dynamic size at 1", "dim")


def _print_optimizations(result: manifest.Manifest) -> None:
    """Print what --optimize made of the whole model and of each part, if it was used."""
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
    print_line()
    print_table(
        (f"{records[0][1].tool} {records[0][1].version}", ">nodes", ">size", "result"),
        rows[:_MAX_PARTS_SHOWN],
    )
    if len(rows) > _MAX_PARTS_SHOWN:
        applied = sum(record.applied for _, record in records)
        print_line(f"and {len(rows) - _MAX_PARTS_SHOWN} more; {applied} of {len(rows)} were optimised", "dim")


def _print_fallbacks(fallbacks: list[tuple[str, list[str]]], limit: int) -> None:
    """Print the first reasons why nodes fell back to another device, each with a count and an example."""
    rows = [
        (len(nodes), textwrap.wrap(why, _REASON_WIDTH, break_long_words=False), nodes[0])
        for why, nodes in fallbacks
    ]
    _print_reasons((">nodes", "fell back because", "such as"), rows, limit)


def _print_raised(raised: list[manifest.Raised]) -> None:
    """Print the first reasons why nodes are in a wider precision, each with a count and an example."""
    rows = [
        (len(each.nodes), each.precision, textwrap.wrap(each.reason, _REASON_WIDTH - 16), each.nodes[0])
        for each in raised
    ]
    _print_reasons((">nodes", "raised to", "because", "such as"), rows, _MAX_REASONS_SHOWN)


def _print_reasons(headings: Sequence[str], rows: Sequence[Sequence[object]], limit: int) -> None:
    print_line()
    print_table(headings, rows[:limit])
    if len(rows) > limit:
        print_line(f"and {counted(len(rows) - limit, 'more reason')}; --json lists them all", "dim")


def _print_overview(facts: dict[str, Any]) -> None:
    """Print a model's size, inputs and outputs, ops and best cut points."""
    opsets = ", ".join(f"{domain} {version}".strip() for domain, version in facts["opsets"].items())
    nodes, weights = counted(facts["nodes"], "node"), format_size(facts["weight_bytes"])
    print_line(
        f"{facts['model']}: {nodes}, {weights} of weights, IR {facts['ir_version']}, opset {opsets}", "bold"
    )
    print_line()
    print_table(
        ("", "tensor", "type"),
        [(side[:-1], *item) for side in ("inputs", "outputs") for item in facts[side].items()],
    )
    print_line()
    print_table(
        ("op", ">count", ">weights"),
        [(op["op"], op["count"], _format_bytes(op["weight_bytes"])) for op in facts["ops"]],
    )
    print_line()
    rows = [
        (
            point["cut"],
            _format_bytes(point["weight_bytes_before"]),
            _format_bytes(point["weight_bytes_after"]),
            truncate_lines(_crossing_types(point), 3),
        )
        for point in facts["cut_points"]
    ]
    if rows:
        print_table(("best cut points", ">weights before", ">after", "what crosses"), rows)
    else:
        print_line("There is no place to cut this model.")


def _print_coverage(facts: dict[str, Any]) -> None:
    """Print how much of the model each device would run, and why the rest falls back."""
    nodes, compute = (max(1, sum(row[key] for row in facts["devices"])) for key in ("nodes", "compute"))
    rows = [
        (
            row["device"],
            row["parts"],
            f"{row['nodes']} ({row['nodes'] / nodes:.0%})",
            format_share(row["compute"] / compute),
            _format_bytes(row["weight_bytes"]),
        )
        for row in facts["devices"]
    ]
    print_line()
    print_table(("device", ">parts", ">nodes", ">compute", ">weights"), rows)
    if facts["fallbacks"]:
        _print_fallbacks([(item["reason"], item["nodes"]) for item in facts["fallbacks"]], limit=40)
    for note in ["", *facts["notes"]] if facts["notes"] else ():
        print_line(note)
    print_warnings(facts["warnings"])


def _crossing_types(point: dict[str, Any]) -> list[str]:
    """List the types of the tensors that cross a cut. Its own comes first, as a long list is truncated."""
    crossing = point["crossing"]
    return [crossing[name] for name in sorted(crossing, key=lambda name: name != point["cut"])]


def _format_type(tensor: manifest.Tensor) -> str:
    return tensor.dtype + format_shape(tensor.shape)


def _format_bytes(count: int) -> str:
    return format_size(count) if count else "-"


def _format_shares(shares: dict[str, float]) -> str:
    return ", ".join(f"{name} {format_share(share)}" for name, share in shares.items())
