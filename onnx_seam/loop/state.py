"""Pair each output that holds state with the input that takes it at the next step."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from types import MappingProxyType

from onnx_seam.data.roles import InputRole
from onnx_seam.graph.index import Graph
from onnx_seam.graph.tensors import TensorSpec, may_be_same_shape
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import command_line, did_you_mean, quoted
from onnx_seam.util.notation import Settings, parse_settings

Words = tuple[str, ...]

_TIME_WORDS = frozenset(
    "past present prev previous next new old updated cur current init initial final".split()
)
# `audio_in` and `audio_out` are no pair, so these count only beside a word for state.
_DIRECTION_WORDS = frozenset("in input out output r n".split())
_STATE_WORDS = frozenset(
    "state states cache caches cached mem mems memory hidden cell h c kv key value buf buffer".split()
)
_MAX_LISTED = 8


def find_pairs(source: Graph, roles: Mapping[str, InputRole], carry: Settings) -> dict[str, str]:
    """Return the input for each state output. `carry` overrules, and `OUTPUT=` unpairs."""
    pairs = known_pairs(source, roles, given_pairs(source, carry))
    if not pairs:
        raise _no_pair_error(source)
    return pairs


def known_pairs(
    source: Graph, roles: Mapping[str, InputRole], given: Mapping[str, str] = MappingProxyType({})
) -> dict[str, str]:
    """Return the pairs that are `given`, then those that attention shows, and then those that names do."""
    caches = ((role.cache.output, name) for name, role in roles.items() if role.cache and role.cache.output)
    pairs = {output: name for output, name in caches if name not in given.values()} | dict(given)
    pairs |= _pairs_by_name(source, pairs)
    return {output: pairs[output] for output in source.outputs if pairs.get(output)}


def _pairs_by_name(source: Graph, given: Mapping[str, str]) -> dict[str, str]:
    """Pair the outputs and inputs whose names and types fit, apart from those that are `given`."""
    inputs = [name for name in source.inputs if name not in given.values()]
    by_stem: dict[Words, list[str]] = {}
    for name in inputs:
        for stem in _stems(_without_exporter_suffix(name, source), last="0"):
            by_stem.setdefault(stem, []).append(name)
    found: dict[str, str] = {}
    for output in (name for name in source.outputs if name not in given and name not in source.inputs):
        for stem in _stems(output, last="n"):
            fitting = [
                name
                for name in by_stem.get(stem, ())
                if _can_renew(source.outputs[output], source.inputs[name])
            ]
            if len(fitting) == 1:
                found.setdefault(output, fitting[0])
    claims = Counter(found.values())
    return {output: name for output, name in found.items() if claims[name] == 1}


def looks_like_state(name: str) -> bool:
    words = _words(name)
    return "past" in words or not (_STATE_WORDS.isdisjoint(words) or words[-2:] == ("hidden", "states"))


def pair_by_type(source: Graph, inputs: list[str], outputs: list[str]) -> dict[str, str]:
    """Return an output for each of the inputs that is declared just like one, whatever their names."""
    found: dict[str, str] = {}
    for name in inputs:
        taken = source.inputs[name]
        for output in (each for each in outputs if each not in found.values()):
            made = source.outputs[output]
            sizes = zip(made.leaf.shape or (), taken.leaf.shape or (), strict=False)
            if _can_feed(made, taken) and any(isinstance(a, int) and 1 < a == b for a, b in sizes):
                found.setdefault(name, output)
    return found


def _without_exporter_suffix(name: str, source: Graph) -> str:
    """Strip the `.1` or `_orig` that PyTorch's exporters add to an input that is named like an output."""
    plain = re.sub(r"(\.1|_orig)$", "", name)
    return plain if plain in source.outputs and looks_like_state(plain) else name


def _words(name: str) -> Words:
    """Split a name in snake case or camel case into lower-case words and numbers."""
    return tuple(word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name))


def _stems(name: str, last: str) -> Iterator[Words]:
    """Yield what may be left of a name without the words that say when, the likeliest first.

    `last` marks the first or the last of a series, as in `h0` and `hn`.
    """
    words = _words(re.sub(r"key_?values|key_value(?=\.)", "", name))
    if not _TIME_WORDS.isdisjoint(words) or not _DIRECTION_WORDS.intersection(words):
        stem = tuple(word for word in words if word not in _TIME_WORDS)
        if stem or {"past", "present"}.intersection(words):
            yield stem
    else:
        yield words
    if looks_like_state(name) and not _DIRECTION_WORDS.isdisjoint(words):
        yield tuple(word for word in words if word not in _TIME_WORDS | _DIRECTION_WORDS)
    if short := re.fullmatch(rf"(h|c|\w*state)_?{last}", name, re.IGNORECASE):
        yield _words(short[1])


def new_rows_axis(made: TensorSpec, taken: TensorSpec) -> int | None:
    """Return the one axis on which an output is shorter than a cache, and so holds only the new rows."""
    if made.type_name() != taken.type_name() or len(made.shape or ()) != len(taken.shape or ()):
        return None
    sizes = list(enumerate(zip(made.shape or (), taken.shape or (), strict=True)))
    fixed = [(axis, a < b) for axis, (a, b) in sizes if isinstance(a, int) and isinstance(b, int) and a != b]
    return fixed[0][0] if len(fixed) == 1 and fixed[0][1] and len(sizes) > 2 else None


def _can_renew(made: TensorSpec, taken: TensorSpec) -> bool:
    return _can_feed(made, taken) or new_rows_axis(made, taken) is not None


def _can_feed(made: TensorSpec, taken: TensorSpec) -> bool:
    """Tell whether an output of the first type may be fed to an input of the second."""
    if not made.is_typed:
        return True
    if taken.kind == "optional" and made.kind != "optional" and taken.inner is not None:
        taken = taken.inner
    return made.type_name() == taken.type_name() and may_be_same_shape(made.leaf.shape, taken.leaf.shape)


def given_pairs(source: Graph, carry: Settings) -> dict[str, str]:
    """Read `--carry`, and check its names and types."""
    pairs, inputs = parse_settings(carry, "--carry"), source.all_inputs
    for output, name in pairs.items():
        if output not in source.outputs:
            raise SeamError(
                f"--carry names {output!r}, which is not an output of {source.model.name}",
                f"{did_you_mean(output, source.outputs)}Write the output first: --carry OUTPUT=INPUT",
            )
        if name == "":
            continue
        if not isinstance(name, str) or name not in inputs:
            raise SeamError(
                f"--carry names {name!r}, which is not an input of {source.model.name}",
                f"{did_you_mean(str(name), inputs)}The inputs are {quoted(inputs)}.",
            )
        if not _can_renew(source.outputs[output], inputs[name]):
            raise SeamError(
                f"--carry cannot feed {output!r}, which is {source.outputs[output]}, "
                f"to {name!r}, which is {inputs[name]}",
                "Pair an output with an input of its own type.",
            )
        if list(pairs.values()).count(name) > 1:
            raise SeamError(f"--carry feeds two outputs to {name!r}", "Keep one of them.")
    return pairs


def _no_pair_error(source: Graph) -> SeamError:
    """Make the error for a model without state, with the `--carry` flags whose types would fit."""
    cause = (
        f"--steps needs state, and no output of {source.model.name} pairs with an input by its name or use"
    )
    candidates = [
        (output, name)
        for output, made in source.outputs.items()
        for name, taken in source.all_inputs.items()
        if _can_feed(made, taken) and output != name
    ]
    if not candidates:
        return SeamError(
            cause,
            f"No output ({quoted(source.outputs)}) has the type of an input ({quoted(source.inputs)}). "
            "Export the model with its cache, or leave out --steps. If only the parts have one, and their "
            "tokens have another name, add --rename.",
        )
    candidates.sort(key=lambda pair: -sum(map(looks_like_state, pair)))
    lines = [f"  {command_line('--carry', f'{output}={name}')}" for output, name in candidates[:_MAX_LISTED]]
    lines += [f"  and {len(candidates) - _MAX_LISTED} more"] if len(candidates) > _MAX_LISTED else []
    return SeamError(cause, "\n".join(["Name each pair. These fit by type:", *lines]))
