"""merge(): from a chain of parts to one model."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from pathlib import Path

from partitioner.common.atomic import staged_files
from partitioner.common.errors import SeamError, did_you_mean, quoted
from partitioner.common.notation import Settings, as_list, require_outputs
from partitioner.common.paths import StrPath, to_utf8
from partitioner.model.graph import Graph
from partitioner.model.storage.writing import data_name
from partitioner.model.tensors import Specs, TensorSpec
from partitioner.options.shared import Libraries, SizeOptions
from partitioner.options.splitting import BESIDE, INSIDE, SHARED, Names
from partitioner.parts import manifest, samsung
from partitioner.parts.building import Outline, build_parts
from partitioner.parts.describing import describe
from partitioner.parts.loading import (
    PartSet,
    find_parts,
    interface_of_chain,
    require_readable,
    require_whole,
    specs_of,
)
from partitioner.parts.manifest import FALLBACK_DEVICE
from partitioner.parts.names import given_pairs, only_pairing
from partitioner.parts.part import Part
from partitioner.parts.wiring import in_run_order
from partitioner.parts.writing import write_parts
from partitioner.rewrite.merge.chain import merged
from partitioner.runtime.registry import default_choice
from partitioner.shapes.typed import TypedGraph


def merge(
    parts: StrPath,
    output: StrPath,
    *,
    weights: str | None = None,
    outputs: Names = None,
    rename: Settings = None,
    subgraphs: StrPath | None = None,
    custom_ops: Libraries = None,
) -> manifest.Manifest:
    """Join the chain in the folder `parts` into the file `output`, and return a manifest of that one part.

    Keywords are the flags of `partition merge`. Raises SeamError, leaving nothing behind, if it cannot.
    """
    if weights not in (None, INSIDE, BESIDE):
        raise SeamError(f"--weights is {weights!r}", f"For one model, choose {INSIDE} or {BESIDE}.")
    target, choice, found = Path(output), default_choice(custom_ops), find_parts(parts, subgraphs)
    require_readable(found)
    _spare_the_parts(found, target)
    found, warnings = _with_chain_names(found, rename)
    inputs, _, ends = interface_of_chain(found)
    ends = ends if outputs is None else _chosen(outputs, found.parts, ends)
    require_whole(found, inputs, ends)
    model, notes = merged(found.parts, inputs, ends, choice)

    file = to_utf8(target.name)
    typed = TypedGraph.of(Graph(model.with_proto(model.proto, file)), SizeOptions(), choice)
    outline = Outline(file, FALLBACK_DEVICE, tuple(typed.graph.live), list(inputs), list(ends))
    is_beside = weights == BESIDE if weights else any(part.model.data_files for part in found.parts)
    # As SHARED, even equal weights that must keep their own names or shapes are stored once.
    built, more_warnings = build_parts(typed, [outline], SHARED if is_beside else weights)
    with staged_files(target) as folder:
        written = write_parts(built, folder, typed)

    result = describe(typed.graph, written, built[0].inputs, built[0].outputs, lambda _: None)
    if record := found.manifest:
        result = replace(result, source=record.source, values=record.values, inlined=record.inlined)
    else:
        result = replace(result, source=manifest.Source("", None, []))
        warnings += _guesses(found.parts, is_told_outputs=outputs is not None)
    return replace(result, strategy="merge", notes=notes, warnings=warnings + more_warnings + result.warnings)


def _spare_the_parts(found: PartSet, target: Path) -> None:
    written = (target, Path(data_name(str(target))))
    is_a_list = target.name in (manifest.FILE_NAME, samsung.FILE_NAME) and target.exists()
    if is_a_list or any(part.model.is_stored_in(file) for part in found.parts for file in written):
        raise SeamError(
            f"writing {target} would overwrite a file of the chain",
            "Choose another file with -o, outside the folder of parts.",
        )


def _with_chain_names(found: PartSet, rename: Settings) -> tuple[PartSet, list[str]]:
    """Apply the user's pairs, and then give each part the names that the manifest has for it."""
    given = given_pairs(found.parts, rename)
    parts, guessed = [part.with_names(given) for part in found.parts], dict[str, str]()
    for position, entry in enumerate(found.manifest.parts if found.manifest else ()):
        part = parts[position]
        pairs = _paired(part.inputs, specs_of(entry.inputs), found)
        pairs |= _paired(part.outputs, specs_of(entry.outputs), found)
        parts[position] = part.with_names(pairs)
        guessed |= pairs
    named = replace(found, parts=parts if found.is_listed else in_run_order(parts, ()))
    if not guessed:
        return named, []
    listed = ", ".join(f"{own!r} as {theirs!r}" for own, theirs in guessed.items())
    return named, [f"the parts' names are not the manifest's, and only one pairing fits: {listed}"]


def _paired(own: Specs, listed: Specs, found: PartSet) -> dict[str, str]:
    """A name that one part gives and another takes is in order, whatever the manifest says."""

    def is_agreed(name: str) -> bool:
        return any(name in part.inputs for part in found.parts) and any(
            name in part.outputs for part in found.parts
        )

    return only_pairing(
        {name: spec for name, spec in own.items() if name not in listed and not is_agreed(name)},
        {name: spec for name, spec in listed.items() if name not in own},
    )


def _chosen(outputs: Names, parts: list[Part], ends: Specs) -> dict[str, TensorSpec]:
    given = {name: spec for part in reversed(parts) for name, spec in part.outputs.items()} | dict(ends)
    names = as_list(outputs)
    require_outputs(names)
    for name in names:
        if name not in given:
            raise SeamError(
                f"no part gives out {name!r}", f"{did_you_mean(name, given)}They give {quoted(given, 20)}."
            )
    return {name: given[name] for name in names}


def _guesses(parts: list[Part], *, is_told_outputs: bool) -> list[str]:
    """Say what could only be guessed, for want of a manifest."""
    warnings, uses = [], Counter(name for part in parts for name in {*part.inputs, *part.outputs})
    if len(parts) > 1 and not is_told_outputs:
        warnings.append("there is no manifest, so the outputs are what no part reads; --outputs names others")
    apart = [part.file for part in parts if all(uses[name] == 1 for name in (*part.inputs, *part.outputs))]
    if len(parts) > 1 and apart:
        warnings.append(f"no tensor joins {quoted(apart)} to another part; --rename pairs names that differ")
    return warnings
