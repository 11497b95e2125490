"""Give the parts' inputs and outputs the source's names, where a converter changed them."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from onnx_seam.chain import manifest
from onnx_seam.chain.loader import PartSet, specs_of
from onnx_seam.chain.parts import Part, in_run_order
from onnx_seam.chain.renames import pair_by_type, parse_renames
from onnx_seam.graph.index import Graph
from onnx_seam.graph.tensors import Specs
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import Kind, Message, did_you_mean, quoted
from onnx_seam.util.notation import Settings, parse_settings


class NameWarning(Kind):
    """What was assumed in order to match the parts with the source."""

    PAIRS_GUESSED = "the parts' names are not the source's, and only one pairing fits: {listed}"
    WHOLE_MODEL_LEFT_OUT = "left out, as it is a whole model and not a part: {listed}"


class RenamedParts(NamedTuple):
    """The parts under the source's tensor names, and which of those names were guessed."""

    found: PartSet
    guessed: list[tuple[str, str, str]]  # the part, its own name, and the source's
    warnings: list[Message]


def with_source_names(source: Graph, found: PartSet, rename: Settings) -> RenamedParts:
    """Apply `--rename`, then pair the names that are still unconnected, where only one pairing fits."""
    given = _given_pairs(source, found.parts, rename)
    parts, warnings = [part.with_names(given) for part in found.parts], list[Message]()
    if not found.has_listed_order:
        parts, warnings = _without_whole_models(source, parts)
    unconnected, guessed = _UnconnectedNames(source, parts, found.manifest), []
    for position, part in enumerate(parts):
        if pairs := unconnected.pairs(part):
            as_loaded = next(each for each in found.parts if each.file == part.file)
            parts[position] = as_loaded.with_names(given | pairs)
            guessed += [(part.file, part_name, source_name) for part_name, source_name in pairs.items()]
    if guessed:
        renamed = list(dict.fromkeys(guess[1:] for guess in guessed))
        listed = ", ".join(f"{part_name!r} as {source_name!r}" for part_name, source_name in renamed)
        warnings.append(NameWarning.PAIRS_GUESSED(listed=listed, pairs=renamed))
    if not found.has_listed_order and (given or guessed):
        parts = in_run_order(parts, source.inputs)
    return RenamedParts(replace(found, parts=parts), guessed, warnings)


def _given_pairs(source: Graph, parts: list[Part], rename: Settings) -> dict[str, str]:
    """Read `--rename`, and check that the source has each tensor that it names."""
    for source_name in parse_settings(rename, "--rename"):
        if not source.has_tensor(source_name):
            raise SeamError(
                f"--rename names {source_name!r}, which is not a tensor of {source.model.name}",
                f"{did_you_mean(source_name, [*source.inputs, *source.producer])}"
                "Write the source's name first: --rename SOURCE_NAME=PART_NAME",
            )
    return parse_renames(parts, rename)


def _without_whole_models(source: Graph, parts: list[Part]) -> tuple[list[Part], list[Message]]:
    """Leave out any copy of the source, which would stand in for a part that is missing."""

    def is_whole_model(part: Part) -> bool:
        return part.inputs.keys() <= source.inputs.keys() and source.outputs.keys() <= part.outputs.keys()

    pieces = [part for part in parts if not is_whole_model(part)]
    if not pieces or len(pieces) == len(parts):
        return parts, []
    files = [part.file for part in parts if is_whole_model(part)]
    return pieces, [NameWarning.WHOLE_MODEL_LEFT_OUT(listed=quoted(files), files=files)]


class _UnconnectedNames:
    """Pairs the parts' names that nothing feeds or reads with the source's names that are left over."""

    def __init__(self, source: Graph, parts: list[Part], record: manifest.Manifest | None) -> None:
        self._source = source
        self._read = {name: spec for part in parts for name, spec in part.inputs.items()}
        self._made = {name: spec for part in parts for name, spec in part.outputs.items()}
        self._listed = {entry.file: entry for entry in record.parts} if record else {}

    def pairs(self, part: Part) -> dict[str, str]:
        """Return the source's name for each unconnected input and output of a part, where only one fits."""
        source = self._source
        unfed = {n: s for n, s in part.inputs.items() if not source.has_tensor(n) and n not in self._made}
        unread = {n: s for n, s in part.outputs.items() if not source.has_tensor(n) and n not in self._read}
        if not unfed and not unread:
            return {}
        if entry := self._listed.get(part.file):
            takes, gives = specs_of(entry.inputs), specs_of(entry.outputs)
        else:
            inner = {name: spec for name, spec in self._made.items() if name not in source.outputs}
            takes = {n: spec for n, spec in (inner | source.inputs).items() if n not in self._read}
            needed = {name: spec for name, spec in self._read.items() if name not in source.inputs}
            gives = {n: spec for n, spec in (needed | source.outputs).items() if n not in self._made}

        def available(specs: Specs) -> Specs:
            in_use = (*part.inputs, *part.outputs)
            return {
                name: spec for name, spec in specs.items() if source.has_tensor(name) and name not in in_use
            }

        return pair_by_type(unfed, available(takes)) | pair_by_type(unread, available(gives))
