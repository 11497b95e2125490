"""Carry out each command, with the options that were read from its flags."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import partitioner
from partitioner.cli.printing import print_inspection, print_model, print_split
from partitioner.cli.terminal import progress_shown, say, warn
from partitioner.common.quoting import command_line
from partitioner.model.graph import Graph
from partitioner.model.storage.reading import load_model
from partitioner.options.shared import BackendOptions, SizeOptions
from partitioner.options.splitting import SplitOptions
from partitioner.parts import manifest
from partitioner.planning.request import read_request
from partitioner.rewrite.fixing import fix_values
from partitioner.runtime.registry import default_choice
from partitioner.shapes.typed import TypedGraph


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
