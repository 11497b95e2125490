"""Decide from the options what a verification is fed: which samples, at what sizes, and in what loop."""

from __future__ import annotations

import itertools
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnx_seam.backends.registry import default_choice
from onnx_seam.chain.loader import PartSet
from onnx_seam.chain.parts import made_by
from onnx_seam.graph.index import Graph
from onnx_seam.loop.roles import Loop, described_counts, find_loop
from onnx_seam.loop.samples import DEFAULT_STEPS
from onnx_seam.loop.uncached import UncachedForm, find_forms
from onnx_seam.util.errors import SeamError
from onnx_seam.util.notation import parse_settings
from verifier.job.board import exported_steps, sample_folders
from verifier.job.fixed_values import FixedInputs
from verifier.job.input_sizes import InputSizes, sizes_fixed_by_parts
from verifier.job.joined_parts import joined
from verifier.options import VerifyOptions
from verifier.samples.edge_case_inputs import calibrated_ranges
from verifier.samples.tasks import Task, choose_tasks


class InputPlan:
    """Chooses the samples to run: their sizes and ranges, where they come from, and whether they loop."""

    def __init__(
        self, source: Graph, original: Graph, found: PartSet, fixed: FixedInputs, options: VerifyOptions
    ) -> None:
        """`source` is the `original` with the `fixed` inputs applied; `options` has no value for those."""
        self.ranges = parse_settings(options.values.range, "--range")
        self.values = parse_settings(options.values.value, "--value")
        self.loop, self.uncached = _find_loop(source, found, options, self.values)
        if self.uncached and self.uncached.is_source:  # inputs are made for the side that has the cache
            source = original = joined(found.parts)
        elif self.uncached:
            found = replace(found, parts=[], manifest=None)
        self.sizes = InputSizes(original, found.parts, options.sizes, fixed)
        self.specs, self.size_warnings = sizes_fixed_by_parts(self.sizes.chosen, found)
        self.adapter = self.sizes.adapter(source, self.specs, options.images)
        if self.loop is None:
            self.adapter.fill_values = self.values
        else:
            loops = [self.loop, *([self.uncached.roles] if self.uncached else ())]
            used = described_counts(self.values).keys() & {name for each in loops for name in each.counts}
            used |= self.uncached.constants.keys() if self.uncached else set()
            self.values = {name: value for name, value in self.values.items() if name not in used}
            self.adapter.require_only(self.loop.required_inputs, are_chunks=bool(self.loop.chunks))
        recorded, steps = options.board.recorded, self.loop.steps if self.loop else None
        self.recordings = [] if recorded is None else sample_folders(Path(recorded).absolute(), steps)
        self.tasks = choose_tasks(
            source,
            options.inputs,
            recordings=self.recordings,
            sizes=self.sizes,
            adapter=self.adapter,
            loop=self.loop,
        )
        self.calibrated = {} if self.tasks.are_given else calibrated_ranges(source, found.parts)

    def first_task(self) -> Task:
        """Return the first sample to run, which stays the first."""
        items = iter(self.tasks.items)
        first = next(items)
        self.tasks = self.tasks._replace(items=itertools.chain([first], items))
        return first

    @property
    def has_unused_values(self) -> bool:
        """Whether a --range or a --value had no effect, since the user's samples hold that input."""
        is_unused = self.ranges or self.values.keys() - self.adapter.filled_inputs
        return self.tasks.are_given and self.loop is None and bool(is_unused)


def _find_loop(
    source: Graph, found: PartSet, options: VerifyOptions, values: dict[str, Any]
) -> tuple[Loop | None, UncachedForm | None]:
    """Return the loop that --steps or a recording asks for; and the side without a cache, if one has none."""
    steps, carry, recorded = options.loop.steps, options.loop.carry, options.board.recorded
    steps = steps or (None if recorded is None else exported_steps(Path(recorded)))
    if steps is None and carry:
        raise SeamError("--carry pairs the state of a loop, and no loop was asked for", "Add --steps N.")
    typing = default_choice(options.backends.custom_ops)
    if chain := None if options.pairing.partial else _chain_with_other_inputs(source, found):
        forms = find_forms(source, chain, steps or DEFAULT_STEPS, carry, values, typing)
        # Parts that still give the state out, and no longer take it, may have lost it by a fault.
        if forms and (steps or forms[1].is_source or chain.outputs.keys().isdisjoint(forms[0].carried)):
            _refuse_for_two_forms(options)
            return forms
    return (None if steps is None else find_loop(source, steps, carry, values, typing)), None


def _chain_with_other_inputs(source: Graph, found: PartSet) -> Graph | None:
    """Return the parts as one graph, if they do not take just what the source reads."""
    taken = {name for part in found.parts for name in part.inputs} - made_by(found.parts)
    is_alike = source.inputs.keys() & source.readers.keys() <= taken <= source.inputs.keys()
    if is_alike or found.unreadable or not found.parts:
        return None
    try:
        return joined(found.parts)
    except SeamError:  # the chain is broken, which the verdict will say
        return None


def _refuse_for_two_forms(options: VerifyOptions) -> None:
    """Refuse the options that feed a part or a layer the source's own values."""
    given = [*options.board.given(), *options.work.given()]
    for flag in (option.flag for option, _ in given if option.flag not in ("--jobs", "--scheduler")):
        raise SeamError(
            f"{flag} needs the source's tensors, and only one side has a cache, so they are not the parts'",
            "Leave it out, or give a source in the same form as the parts.",
        )
