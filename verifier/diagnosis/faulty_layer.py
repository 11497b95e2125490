"""Find the layer that explains most of a failure: by its own error, and by what that does further on."""

from __future__ import annotations

import logging
import math
import statistics
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from onnx_seam.chain.parts import Finding, Part
from onnx_seam.compare.comparator import TensorComparator
from onnx_seam.compare.results import TensorResult
from onnx_seam.compare.runs import Sample
from onnx_seam.compare.thresholds import (
    BEYOND_ROUNDING_DB,
    EQUAL_EFFECT_DB,
    EXPLAINS_LITTLE_DB,
    EXPLAINS_MOST_DB,
    GROSS_ERROR_DB,
    NEGLIGIBLE_LAYER_DB,
)
from onnx_seam.compare.tolerances import Limits
from onnx_seam.graph.tensors import Value, Values, bytes_of, dtype_of, is_float
from onnx_seam.sensitivity.effects import OutputScorer
from onnx_seam.sensitivity.fusion import (
    FaultyFusion,
    LayerGroup,
    LayerOutline,
    combined_db,
)
from onnx_seam.sensitivity.layer_runner import LayerRunner
from onnx_seam.sensitivity.layers import Layer
from onnx_seam.sensitivity.pairing import OPAQUE_CONTEXT, Pairing
from onnx_seam.sensitivity.screening import Screening
from onnx_seam.util.errors import LoadError, RunError
from onnx_seam.util.progress import with_progress
from verifier.diagnosis.blame_reasons import (
    fusion_reason,
    layer_reason,
    likely_causes,
    spread_reason,
    whole_part_reason,
)
from verifier.diagnosis.reproducer import REPRODUCER, options_to_repeat, reproducer_limits, write_reproducer
from verifier.job.job import Job, layered_chain
from verifier.results import Blame
from verifier.verdict.structure import changed_names

logger = logging.getLogger(__name__)

_MAX_MEASURED = 64
_MAX_HELD_BYTES = 1 << 28
_FEW = 3

_Targets = dict[str, Limits]  # the tensors whose failure is to be explained


class _DifferingLayer(NamedTuple):
    """A layer that differs from the source's, and so may be the one to blame."""

    part: Part
    pairing: Pairing
    layer: Layer
    position: int  # in run order
    own_db: float  # by which the layers take their turn


class FaultyLayerSearch:
    """Narrows a blame from a part to one layer, on a sample that shows the failure."""

    def __init__(
        self,
        job: Job,
        sample: Sample,
        changes: list[Finding],
        *,
        folder: Path | None,
        missed_rate: str | None,
    ) -> None:
        """A reproducer is written into `folder`. `missed_rate` is given if only a task or top-1 fails."""
        self._job, self._sample, self._changes, self._folder = job, sample, changes, folder
        self._chain = layered_chain(job, sample)
        self._runner = LayerRunner(self._chain, sample)
        self._comparator = TensorComparator.over(self._runner.source)
        self._missed_rate = missed_rate
        tolerances = job.setup.tolerances
        self._scorer = OutputScorer(
            self._runner.source, sample.feeds, tolerances.tasks if tolerances.judged_outputs else ()
        )
        self._own_dbs: list[float] = []  # the own SQNR of each layer that differs
        # Every layer of the blamed part, if another backend runs it and so may fuse them.
        self._fusible: tuple[Part, Pairing, list[LayerOutline]] | None = None

    def blame_run_failure(self, parts: list[Part], blame: Blame) -> Blame:
        """For a part that will not run, blame the first layer that does not either, or that is far off.

        Wrong sizes or indices stop a part more often than wrong floats do, and rounding hardly ever does.
        """
        worst, rank = None, (True, float(BEYOND_ROUNDING_DB))
        for found in self._differing_layers(parts, blame, will_not_run=True):
            layer = found.layer
            if layer.own_error.db == -math.inf:
                return self._blame_on(found, blame)
            holds_floats = is_float(dtype_of(layer.source_value))
            own_rank = holds_floats, layer.own_error.db if holds_floats else 0
            if own_rank < rank:
                worst, rank = found, own_rank
        return blame if worst is None else self._blame_on(worst, blame)

    def blame_mismatch(
        self, parts: list[Part], failing: list[TensorResult], blame: Blame, wrong: str | None
    ) -> Blame:
        """Blame the layer with the largest effect on the `failing` tensors, or the one known to be `wrong`.

        The layers with the largest errors of their own are measured first, until one explains the failure.
        If all of them together do not, the backend may be wrong where it fuses some.
        """
        total_db = min(
            (
                row.metrics.ranking_sqnr_db if row.metrics.min_agreement is None else row.metrics.blame_db
                for row in failing
            ),
            default=math.inf,
        )
        by_file = self._job.parts_by_file
        targets = {row.tensor: self._job.limits(row.tensor, by_file[row.part]) for row in failing}
        screening = Screening(self._chain, total_db, partial(self._effect_of, targets=targets))
        while True:
            differing = self._largest_errors(self._differing_layers(parts, blame, screening=screening))
            logger.info("%d layers differ from the source's", len(self._own_dbs))
            for found in (found for found in differing if found.layer.tensor == wrong):
                return self._blame_on(found, blame)
            has_no_choice = not differing or [found.part.file for found in differing] == [blame.part]
            if has_no_choice and self._fusible is None:
                break
            effects = self._first_effects(differing, total_db, targets)
            if fusion := self._blame_fusion(blame, total_db, effects, screening):
                return fusion
            if not screening.stop_if_unexplained(effects):
                break
            self._runner, self._own_dbs, self._fusible = LayerRunner(self._chain, self._sample), [], None
        if has_no_choice:
            return self._blame_on(differing[0], blame) if differing else blame
        return self._blame_costliest(differing, effects, total_db, targets, blame)

    def _first_effects(
        self, differing: list[_DifferingLayer], total_db: float, targets: _Targets
    ) -> list[float]:
        """Measure the layers' effects in turn, until one explains most of the failure."""
        effects = []
        for found in differing:
            effects.append(self._effect_db(found.layer, targets))
            if len(effects) >= _FEW and min(effects) <= total_db + EXPLAINS_MOST_DB:
                break
        return effects

    def _blame_costliest(
        self,
        differing: list[_DifferingLayer],
        effects: list[float],
        total_db: float,
        targets: _Targets,
        blame: Blame,
    ) -> Blame:
        """Blame the layer with the largest effect, and say so if it explains only a little of the failure."""
        measured = zip(effects, differing, strict=False)
        effect, found = min(measured, key=lambda each: (each[0], each[1].position))
        logger.info(
            "Measured the effects of %d: %r alone gives %.3g dB, and the chain %.3g dB",
            len(effects),
            found.layer.tensor,
            effect,
            total_db,
        )
        if effect == math.inf:
            found = differing[0]
        found = self._producer_if_as_costly(found, effect, differing, targets)
        contributors = self._count_contributors(found.layer)
        if (
            found.part.file != blame.part
            and total_db + EXPLAINS_LITTLE_DB < effect < math.inf
            and contributors <= _FEW
        ):
            return replace(blame, reason=whole_part_reason(blame.reason))
        blame = self._blame_on(found, blame)
        if effect > total_db + EXPLAINS_MOST_DB and contributors > _FEW:
            return replace(blame, reason=spread_reason(contributors, blame.reason), is_spread=True)
        return blame

    def _blame_fusion(
        self, blame: Blame, total_db: float, effects: list[float], screening: Screening
    ) -> Blame | None:
        """Blame layers that err only together, if the single ones' `effects` leave the error unexplained."""
        if self._fusible is None:
            return None
        part, pairing, layers = self._fusible
        # Those that were not measured have smaller errors, so a typical effect is a fair guess for each.
        others = [statistics.median_high(effects)] * (len(self._own_dbs) - len(effects)) if effects else []
        search = screening.fusion_search(part, pairing, layers)
        fusion = search.find(total_db, combined_db([*effects, *others]))
        return None if fusion is None else self._blame_on_fusion(part, pairing, fusion, blame)

    def _producer_if_as_costly(
        self, found: _DifferingLayer, effect: float, differing: list[_DifferingLayer], targets: _Targets
    ) -> _DifferingLayer:
        """Move the blame to the layer before a quantised one, if the two have the same effect.

        The quantiser between them counts for both, and its scale is that of the first one's result.
        """
        layer = found.layer
        producers = (
            each
            for each in differing
            if layer.is_quantized and each.layer.tensor in layer.part_inputs.values()
        )
        return next(
            (
                each
                for each in producers
                if abs(self._effect_db(each.layer, targets) - effect) <= EQUAL_EFFECT_DB
            ),
            found,
        )

    def _count_contributors(self, costliest: Layer) -> int:
        """Count the layers that may share the blame. Rounding does not share it with a gross fault."""
        own = costliest.own_error.db
        bound = GROSS_ERROR_DB if own < GROSS_ERROR_DB else own + NEGLIGIBLE_LAYER_DB
        return sum(db < bound for db in self._own_dbs)

    def _differing_layers(
        self,
        parts: list[Part],
        blame: Blame,
        *,
        will_not_run: bool = False,
        screening: Screening | None = None,
    ) -> Iterator[_DifferingLayer]:
        """Yield, in run order, each layer of these parts that has an error of its own.

        `will_not_run` says that this is what the blamed part is blamed for.
        """
        job, runner = self._job, self._runner
        for part in parts:
            is_on_baseline = job.choice(part) == self._sample.baseline
            logger.info("Running the layers of %s on sample %d", part.file, self._sample.number)
            if is_on_baseline:
                layers = runner.layers(part, changed=changed_names(part, self._changes))
            else:  # where even a node that is the source's own may differ
                layers = runner.layers(
                    part, subgraphs=screening.subgraphs(runner, part) if screening else None
                )
            for layer in with_progress(layers, f"Looking for the node in {part.file}", 0):
                if part.file == blame.part and not is_on_baseline:
                    self._fusible = self._fusible or (part, runner.pairing, [])
                    self._fusible[2].append(LayerOutline.of(layer))
                # Another backend may refuse a node alone that it runs well enough among the others.
                # That explains a part's failure only if it ends in the same words.
                words = (layer.failure or "").rpartition(": ")[2]
                is_only_refused = words and not (is_on_baseline or (will_not_run and words in blame.reason))
                if layer.own_error.noise and not is_only_refused and layer.failure != OPAQUE_CONTEXT:
                    self._own_dbs.append(layer.own_error.db)
                    if not will_not_run:
                        runner.compensated.add_if_beyond_rounding(layer)
                    yield _DifferingLayer(
                        part, runner.pairing, layer, len(self._own_dbs), self._own_db(layer)
                    )

    def _own_db(self, layer: Layer) -> float:
        """Return a layer's own SQNR. A task may hang on its small channels, as on scores beside boxes."""
        if not self._scorer.tasks or layer.failure is not None:
            return layer.own_error.db
        return self._comparator.sqnr_db(layer.tensor, layer.part_value, layer.source_value)

    def _largest_errors(self, differing: Iterator[_DifferingLayer]) -> list[_DifferingLayer]:
        """Keep as many of the layers with the largest errors as can be held, unless their errors cancel."""
        kept: list[_DifferingLayer] = []
        for found in differing:
            kept = sorted([*kept, found], key=lambda each: (each.own_db, each.position))[:_MAX_MEASURED]
            while (
                len(kept) > _FEW and 2 * bytes_of(each.layer.source_value for each in kept) > _MAX_HELD_BYTES
            ):
                kept.pop()
        return [found for found in kept if found.layer.tensor not in self._runner.compensated.layers]

    def _effect_db(self, layer: Layer, targets: _Targets) -> float:
        """Return the least SQNR among the targets, if this layer alone were the part's."""
        return -math.inf if layer.failure is not None else self._effect_of(layer.changed_values, targets)

    def _effect_of(self, results: Values, targets: _Targets) -> float:
        """Return the least SQNR among the targets, if only these results were wrong."""

        def sqnr_db(name: str, got: Value, ref: Value) -> float:
            # The limits say which scores are tied, and so which changes of order are no error.
            return self._comparator.measure(name, got, ref, targets[name]).ranking_sqnr_db

        if (effects := self._scorer.effects(results, targets, sqnr_db)) is None:
            return -math.inf
        return min([*effects[0].values(), *(score.db for score in effects[1])], default=math.inf)

    def _blame_on(self, found: _DifferingLayer, blame: Blame) -> Blame:
        """Put the blame on this layer, with the reason and, where possible, a reproducer."""
        job, layer, part = self._job, found.layer, found.part
        is_on_task = self._scorer.tasks and self._missed_rate  # so no limit on a tensor is what failed
        limits = Limits() if is_on_task else job.limits(layer.tensor, part)
        metrics = (
            None
            if layer.failure
            else self._comparator.measure(layer.tensor, layer.part_value, layer.source_value, limits)
        )
        reason = layer_reason(
            layer, metrics, limits, self._missed_rate, is_output=layer.tensor in job.outputs
        )
        reason = "; ".join([reason, *likely_causes(job, part, found.pairing, layer)])
        blame = replace(self._located(blame, part, LayerOutline.of(layer)), reason=reason)
        group = LayerGroup.of_one(layer)
        return self._with_reproducer(blame, part, found.pairing, group, reproducer_limits(limits, metrics))

    def _blame_on_fusion(self, part: Part, pairing: Pairing, fusion: FaultyFusion, blame: Blame) -> Blame:
        """Put the blame on one layer of a faulty fusion, and name and reproduce them all."""
        tensor = fusion.layer.tensor
        limits = self._job.limits(tensor, part)
        metrics = self._comparator.measure(tensor, fusion.values[tensor], pairing.source[tensor], limits)
        reason = fusion_reason(self._job, part, fusion.group, metrics)
        blame = replace(self._located(blame, part, fusion.layer), reason=reason)
        return self._with_reproducer(blame, part, pairing, fusion.group, reproducer_limits(limits, metrics))

    def _located(self, blame: Blame, part: Part, layer: LayerOutline) -> Blame:
        node = self._job.source.nodes[layer.main_node]
        name = node.name or part.graph.nodes[part.graph.producer[layer.end.op_output]].name or None
        return replace(blame, part=part.file, node=name, tensor=layer.tensor, op=node.op_type)

    def _with_reproducer(
        self, blame: Blame, part: Part, pairing: Pairing, group: LayerGroup, limits: Limits
    ) -> Blame:
        """Write a reproducer where that is possible, and add it to the blame."""
        try:
            if self._folder is None or not write_reproducer(pairing, group, self._folder / REPRODUCER):
                return blame
        except (LoadError, RunError) as error:
            logger.info("Cannot write a reproducer of %r: %s", blame.tensor, error.cause)
            return blame
        options = options_to_repeat(self._job.choice(part), self._sample.baseline, limits)
        return replace(blame, reproducer=REPRODUCER, reproducer_options=list(options))
