"""Give the parts the source's names, where a converter changed them."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from onnx_seam.chain import manifest
from onnx_seam.chain.loader import PartSet, given_pairs, only_pairing, specs_of
from onnx_seam.chain.parts import Part, in_run_order
from onnx_seam.graph.index import Graph
from onnx_seam.graph.tensors import Specs
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import did_you_mean, quoted
from onnx_seam.util.notation import Settings, parse_settings


class Named(NamedTuple):
    found: PartSet
    guessed: list[tuple[str, str, str]]  # the part, its own name, and the source's
    warnings: list[str]


def with_source_names(source: Graph, found: PartSet, rename: Settings) -> Named:
    """Apply the user's pairs. Then pair what is left loose, wherever that can be done in only one way."""
    given = _given_pairs(source, found.parts, rename)
    parts, warnings = [part.with_names(given) for part in found.parts], list[str]()
    if not found.is_listed:
        parts, warnings = _without_whole_models(source, parts)
    loose, guessed = _LooseEnds(source, parts, found.manifest), []
    for position, original in enumerate(parts):
        if pairs := loose.pairs(original):
            unnamed = next(part for part in found.parts if part.file == original.file)
            parts[position] = unnamed.with_names(given | pairs)
            guessed += [(original.file, own, theirs) for own, theirs in pairs.items()]
    if guessed:
        listed = ", ".join(f"{own!r} as {theirs!r}" for own, theirs in dict.fromkeys(g[1:] for g in guessed))
        warnings.append(f"the parts' names are not the source's, and only one pairing fits: {listed}")
    if not found.is_listed and (given or guessed):
        parts = in_run_order(parts, source.inputs)
    return Named(replace(found, parts=parts), guessed, warnings)


def _given_pairs(source: Graph, parts: list[Part], rename: Settings) -> dict[str, str]:
    for theirs in parse_settings(rename, "--rename"):
        if not source.has_tensor(theirs):
            raise SeamError(
                f"--rename names {theirs!r}, which is not a tensor of {source.model.name}",
                f"{did_you_mean(theirs, [*source.inputs, *source.producer])}"
                "Write the source's name first: --rename SOURCE_NAME=PART_NAME",
            )
    return given_pairs(parts, rename)


def _without_whole_models(source: Graph, parts: list[Part]) -> tuple[list[Part], list[str]]:
    """A copy of the source among the parts, however it was saved, would stand in for any that is missing."""

    def is_whole(part: Part) -> bool:
        return part.inputs.keys() <= source.inputs.keys() and source.outputs.keys() <= part.outputs.keys()

    pieces = [part for part in parts if not is_whole(part)]
    if not pieces or len(pieces) == len(parts):
        return parts, []
    whole = quoted(part.file for part in parts if is_whole(part))
    return pieces, [f"left out, as it is a whole model and not a part: {whole}"]


class _LooseEnds:
    """The names that nothing feeds or reads: those that only the parts have, and those of the source."""

    def __init__(self, source: Graph, parts: list[Part], record: manifest.Manifest | None) -> None:
        self._source = source
        self._read = {name: spec for part in parts for name, spec in part.inputs.items()}
        self._made = {name: spec for part in parts for name, spec in part.outputs.items()}
        self._listed = {entry.file: entry for entry in record.parts} if record else {}

    def pairs(self, part: Part) -> dict[str, str]:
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

        def free(specs: Specs) -> Specs:
            own = (*part.inputs, *part.outputs)
            return {name: spec for name, spec in specs.items() if source.has_tensor(name) and name not in own}

        return only_pairing(unfed, free(takes)) | only_pairing(unread, free(gives))
