"""merge(): from a chain of parts to one model."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from pathlib import Path

from onnx_seam.backends.base import BackendChoice
from onnx_seam.backends.registry import create_backend, default_choice
from onnx_seam.chain import loader, manifest
from onnx_seam.chain.builder import PartSpec, build_parts
from onnx_seam.chain.loader import (
    PartSet,
    find_parts,
    interface_of_chain,
    require_complete,
    require_readable,
    specs_of,
)
from onnx_seam.chain.manifest import FALLBACK_DEVICE
from onnx_seam.chain.parts import Part, in_run_order
from onnx_seam.chain.renames import pair_by_type, parse_renames
from onnx_seam.chain.writer import LoadWarning, build_manifest, load_warnings, write_parts
from onnx_seam.graph.index import Graph
from onnx_seam.graph.storage.writer import data_name
from onnx_seam.graph.tensors import Specs, TensorSpec
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.atomic import staged_files
from onnx_seam.util.errors import LoadError, SeamError
from onnx_seam.util.messages import Kind, Message, did_you_mean, quoted
from onnx_seam.util.notation import Settings, as_list, require_outputs
from onnx_seam.util.option_groups import BESIDE, INSIDE, SHARED, Libraries, SizeOptions
from onnx_seam.util.paths import StrPath, from_utf8, to_utf8
from partitioner.options import Names
from partitioner.passes.merge import MergeNote, merge_parts


class MergeWarning(Kind):
    """What merging could only guess."""

    NAMES_GUESSED = "the parts' names are not the manifest's, and only one pairing fits: {listed}"
    OUTPUTS_GUESSED = "there is no manifest, so the outputs are what no part reads; --outputs names others"
    UNCONNECTED = "no tensor joins {listed} to another part; --rename pairs names that differ"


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
    _refuse_overwriting_parts(found, [target, Path(data_name(str(target)))])
    found, warnings = _with_chain_names(found, rename)
    inputs, _, ends = interface_of_chain(found)
    ends = ends if outputs is None else _named_outputs(outputs, found.parts, ends)
    require_complete(found, inputs, ends)
    model, messages = merge_parts(found.parts, inputs, ends, choice)
    warnings += [each for each in messages if each.kind is MergeNote.NOT_CHECKED]

    file = to_utf8(target.name)
    typed = TypedGraph.of(Graph(model.with_proto(model.proto, file)), SizeOptions(), choice)
    spec = PartSpec(file, FALLBACK_DEVICE, tuple(typed.graph.live), list(inputs), list(ends))
    is_beside = weights == BESIDE if weights else any(part.model.data_files for part in found.parts)
    # As SHARED, even equal weights that must keep their own names or shapes are stored once.
    built, more_warnings = build_parts(typed, [spec], SHARED if is_beside else weights)
    _refuse_overwriting_parts(found, [target.parent / from_utf8(name) for name in built[0].layout().files])
    with staged_files(target) as folder:
        written = write_parts(built, folder, typed)
        _require_loading(load_warnings(written), found.parts, choice)

    result = build_manifest(typed.graph, written, built[0].inputs, built[0].outputs)
    if record := found.manifest:
        result = replace(result, source=record.source, values=record.values, inlined=record.inlined)
    else:
        result = replace(result, source=manifest.Source("", None, []))
        warnings += _guess_warnings(found.parts, has_named_outputs=outputs is not None)
    return replace(
        result,
        strategy="merge",
        notes=[each for each in messages if each.kind is not MergeNote.NOT_CHECKED],
        warnings=[*warnings, *more_warnings, *load_warnings(written)],
    )


def _require_loading(warnings: list[Message], parts: list[Part], choice: BackendChoice) -> None:
    """Refuse a merged model that does not load, unless one of its parts does not load either."""
    failures = [each for each in warnings if each.kind is not LoadWarning.CHECKER_OBJECTS]
    if not failures:
        return
    backend = create_backend(choice)
    try:
        for part in parts:
            backend.load(part.model)
    except LoadError:
        return
    raise SeamError(
        f"the parts load, but the merged model would not: {failures[0].facts['cause']}",
        "Convert the parts so that they have one opset, and agree on their boundaries.",
    )


def _refuse_overwriting_parts(found: PartSet, written: list[Path]) -> None:
    """Refuse to write files, the model's own first, that would overwrite a part, its data or their list."""
    target = written[0]
    is_a_list = target.name in (manifest.FILE_NAME, loader.SUBGRAPHS_FILE_NAME) and target.exists()
    if is_a_list or any(part.model.is_stored_in(file) for part in found.parts for file in written):
        raise SeamError(
            f"writing {target} would overwrite a file of the chain",
            "Choose another file with -o, outside the folder of parts.",
        )


def _with_chain_names(found: PartSet, rename: Settings) -> tuple[PartSet, list[Message]]:
    """Apply the user's pairs, and then give each part the names that the manifest has for it."""
    given = parse_renames(found.parts, rename)
    parts, guessed = [part.with_names(given) for part in found.parts], dict[str, str]()
    for position, entry in enumerate(found.manifest.parts if found.manifest else ()):
        part = parts[position]
        pairs = _pair_names(part.inputs, specs_of(entry.inputs), found)
        pairs |= _pair_names(part.outputs, specs_of(entry.outputs), found)
        parts[position] = part.with_names(pairs)
        guessed |= pairs
    named = replace(found, parts=parts if found.has_listed_order else in_run_order(parts, ()))
    if not guessed:
        return named, []
    listed = ", ".join(f"{own!r} as {in_manifest!r}" for own, in_manifest in guessed.items())
    return named, [MergeWarning.NAMES_GUESSED(pairs=guessed, listed=listed)]


def _pair_names(own: Specs, listed: Specs, found: PartSet) -> dict[str, str]:
    """Pair a part's names with those that the manifest lists, if only one pairing fits.

    A name that one part gives and another takes is in order, whatever the manifest says.
    """

    def is_agreed(name: str) -> bool:
        return any(name in part.inputs for part in found.parts) and any(
            name in part.outputs for part in found.parts
        )

    return pair_by_type(
        {name: spec for name, spec in own.items() if name not in listed and not is_agreed(name)},
        {name: spec for name, spec in listed.items() if name not in own},
    )


def _named_outputs(outputs: Names, parts: list[Part], ends: Specs) -> dict[str, TensorSpec]:
    """Return the types of the tensors that `--outputs` names."""
    given = {name: spec for part in reversed(parts) for name, spec in part.outputs.items()} | dict(ends)
    names = as_list(outputs)
    require_outputs(names)
    for name in names:
        if name not in given:
            raise SeamError(
                f"no part gives out {name!r}", f"{did_you_mean(name, given)}They give {quoted(given, 20)}."
            )
    return {name: given[name] for name in names}


def _guess_warnings(parts: list[Part], *, has_named_outputs: bool) -> list[Message]:
    """Say what could only be guessed, for want of a manifest."""
    warnings, uses = [], Counter(name for part in parts for name in {*part.inputs, *part.outputs})
    if len(parts) > 1 and not has_named_outputs:
        warnings.append(MergeWarning.OUTPUTS_GUESSED())
    unconnected = [
        part.file for part in parts if all(uses[name] == 1 for name in (*part.inputs, *part.outputs))
    ]
    if len(parts) > 1 and unconnected:
        warnings.append(MergeWarning.UNCONNECTED(files=unconnected, listed=quoted(unconnected)))
    return warnings
