"""Once the samples match, probe every changed layer, and say what that means for the verdict."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from onnx import NodeProto

from onnx_seam.chain.parts import Finding, Part
from onnx_seam.chain.subgraphs import CACHE_BYTES, ActivationCache
from onnx_seam.compare.comparator import TensorComparator
from onnx_seam.compare.measurement import measure_converted
from onnx_seam.compare.results import CHAINED
from onnx_seam.compare.runs import Sample
from onnx_seam.compare.thresholds import (
    COMPENSATED_BY_DB,
    EXPLAINS_MOST_DB,
    GROSS_ERROR_DB,
    HARMLESS_DB,
    NOTABLE_EFFECT_DB,
    PROBE_SAME_DB,
)
from onnx_seam.graph import protos
from onnx_seam.graph.tensors import Values
from onnx_seam.sensitivity.effects import effect_on
from onnx_seam.sensitivity.layer_runner import LayerRunner
from onnx_seam.sensitivity.layers import Layer
from onnx_seam.util.errors import LoadError, RunError
from onnx_seam.util.messages import Kind, Message, counted, quoted
from onnx_seam.util.progress import with_progress
from verifier.diagnosis.compensation import Compensation
from verifier.diagnosis.layer_check import LayerCheck, Mismatch, SampleError, limits_for_a_layer
from verifier.diagnosis.layer_probe import LayerProbe
from verifier.job.job import Job, layered_chain
from verifier.results import Blame
from verifier.samples.lookup_tables import ChangedRows
from verifier.samples.output_stats import OutputStats
from verifier.verdict.run_results import RunResults
from verifier.verdict.structure import changed_names

logger = logging.getLogger(__name__)

_MAX_NAMED = 5

_Effects = Callable[[], dict[str, float]]  # gives the SQNR of each output if only one layer differed


class ProbeWarning(Kind):
    """A difference that is not the culprit, or what probing had to leave out."""

    LAYER = "in {part}, the {op} node {node!r}, which makes {tensor!r}, differs from the source's {where}"
    MORE_LAYERS = "{layers} differ as well, at {tensors}"
    NOT_PROBED = (
        "in {part}, {layers} could not be probed, so a change that no sample reached "
        "may be missed at {listed}: {cause}"
    )
    PART_NOT_PROBED = (
        "not all the changed layers of {part} could be probed, so a change that no sample reached "
        "may be missed: {cause}"
    )


class Differs(Kind):
    """On which values a layer differs from the source's."""

    AS_CULPRIT = "it differs from the source's {where}"
    ON_SAMPLE = "when it runs alone: {explanation}"
    ON_OTHER_VALUES = "{condition}, which no sample reached"
    AT_OTHER_SIZES = "when it runs alone at other sizes"
    IN_ROWS = "for these rows of {table!r}: {listed}"


class Unproven(Kind):
    """Why changed layers are shown neither right nor wrong, and what would settle it."""

    IDLE_OUTPUT = (
        "On these inputs, {outputs} stayed empty, constant or near zero, so nothing shows whether "
        "the changes at {listed} are right. Give inputs that the model responds to, with --inputs."
    )
    NOISY_LAYER = (
        "In {part}, the quantised layer that makes {tensor!r} loses much of its signal to rounding and "
        "clipping: {reason}. {remedy}"
    )
    CHANGED_LAYER = (
        "In {part}, the layer that makes {tensor!r} differs from the source's: {reason}. "
        "That may be a fault, or retraining. {remedy}"
    )
    NOT_PROBED = "A preset cannot vouch for a layer by itself, and {warning}. {remedy}"
    GIVE_BOTH = "Give real data with --inputs, and a limit such as --min-sqnr."
    GIVE_INPUTS = "Give real data with --inputs."
    GIVE_LIMIT = "Say how much error is acceptable, with a limit such as --min-sqnr."


class _Difference(NamedTuple):
    """A layer that is not the source's, and on which values."""

    part: Part
    node: NodeProto  # of the source
    tensor: str
    where: Message
    may_be_corrected_bias: bool = False

    def warning(self) -> Message:
        facts = {"op": self.node.op_type, "node": protos.label(self.node), "tensor": self.tensor}
        return ProbeWarning.LAYER(part=self.part.file, where=self.where, **facts)

    def blame(self) -> Blame:
        reason = Differs.AS_CULPRIT(where=self.where)
        return Blame(self.part.file, self.node.name or None, self.tensor, op=self.node.op_type, reason=reason)


@dataclass
class ProbeResults:
    """What probing adds to a run whose samples all match."""

    blame: Blame | None = None  # the first layer that is wrong
    wrong_parts: set[str] = field(default_factory=set)
    unproven: list[Message] = field(default_factory=list)
    is_all_rounding: bool = False  # every changed layer was probed, and shows only what a quantiser does
    warnings: list[Message] = field(default_factory=list)

    def warnings_beside(self, advice: list[Message]) -> list[Message]:
        """Return the warnings, but for that of a layer which the advice names already."""
        named = {each.facts["tensor"] for each in advice if each.kind is Unproven.CHANGED_LAYER}
        return [each for each in self.warnings if each.facts.get("tensor") not in named]


def probe_changes(
    job: Job,
    sample: Sample,
    changes: list[Finding],
    tables: list[ChangedRows],
    results: RunResults,
    edge_cases: list[Values],
) -> ProbeResults:
    """Probe every changed layer and table, after samples that gave these `results`.

    `edge_cases` are the inputs of those samples.
    """
    probes = _Probes(job, sample, results, edge_cases)
    for rows in tables:
        probes.add_table(rows)
    changed_files = {change.part for change in changes}
    for part in (part for part in job.parts if part.file in changed_files):
        logger.info("Probing the changed layers of %s, starting from sample %d", part.file, sample.number)
        probes.add_part(part, changed_names(part, changes))
    return probes.results()


class _Probes:
    """Probes a chain's parts in run order, and sorts out the faults, open questions and warnings."""

    def __init__(self, job: Job, sample: Sample, results: RunResults, edge_cases: list[Values]) -> None:
        self._job, self._chain = job, layered_chain(job, sample)
        self._runner = LayerRunner(self._chain, sample)
        subgraphs = self._chain.reference.subgraphs
        self._edge_cases = [
            ActivationCache(subgraphs, each, sample.seed, CACHE_BYTES // len(edge_cases))
            for each in edge_cases
        ]
        self._wrong: list[_Difference] = []
        self._doubtful: list[tuple[_Difference, Mismatch]] = []
        self._accepted: list[_Difference] = []
        self._left_out: list[Message] = []
        self._compensation = Compensation(job.source, job.outputs)
        self._undone_later: list[tuple[_Difference, Mismatch, bool]] = []  # each with whether it is accepted

        self._output_dbs = {
            row.tensor: row.metrics.ranking_sqnr_db
            for row in results.rows
            if (row.sample, row.step, row.mode, row.role)
            == (sample.number, sample.step or 0, CHAINED, "output")
        }

        idle_outputs = results.coverage.idle_outputs  # a match on these is no evidence for what feeds them
        feeding_active = job.nodes_feeding_outputs(other_than=idle_outputs) if idle_outputs else set()
        self._feeding = {name: set(job.source.ancestors([name])) - feeding_active for name in idle_outputs}
        self._unexercised: list[str] = []  # the results of changed layers that feed only idle outputs

    def add_table(self, rows: ChangedRows) -> None:
        """Compare the changed rows of a lookup table, which no sample may have read."""
        node, tensor = rows.lookup.node, rows.lookup.node.output[0]
        limits = limits_for_a_layer(self._job.limits(tensor, rows.part))
        if rows.failure is not None:
            self._left_out.append(_not_probed_warning(rows.part, {tensor: rows.failure}))
        elif (
            rows.part_values is None
            or measure_converted(rows.part_values, rows.source_values, limits).status == "fail"
        ):
            numbers = rows.numbers.tolist()
            listed = ", ".join([*map(str, sorted(numbers[:6])), *(["..."] if len(numbers) > 6 else [])])
            where = Differs.IN_ROWS(table=rows.lookup.table, rows=numbers, listed=listed)
            can_be_read = bool(self._job.new_input_generator().allowed_ids(rows.ids))
            self._add(_Difference(rows.part, node, tensor, where), is_accepted=not can_be_read)

    def add_part(self, part: Part, changed: Container[str] | None) -> None:
        """Probe each changed layer of a part. One that cannot be probed does not stop the others."""
        runner, chain = self._runner, self._chain
        on_cpu = chain.subgraphs(part, chain.reference.runtime)  # so that a backend's error plays no part
        layers = runner.layers(part, subgraphs=on_cpu, changed=changed, keep_going=True)
        failures: dict[str, str] = {}
        last_active: dict[str, Layer] = {}  # before each idle output
        try:
            for layer in with_progress(layers, f"Probing the changed layers of {part.file}", 0):
                idle = self._idle_outputs_fed_only_by(layer.tensor)
                try:
                    is_probed = self._add_layer(part, layer, feeds_only_idle=bool(idle))
                except (LoadError, RunError) as error:
                    failures[layer.tensor] = error.cause
                    continue
                if idle and not OutputStats.of(layer.source_value).is_idle:
                    last_active |= dict.fromkeys(idle, layer)
                elif idle and not is_probed:
                    self._unexercised.append(layer.tensor)
            failures |= runner.pairing.skipped
            self._unexercised += [
                each.tensor for each in last_active.values() if self._has_drifted(part, each)
            ]
        except (LoadError, RunError) as error:  # of no one layer, as when the part cannot be typed
            self._left_out.append(ProbeWarning.PART_NOT_PROBED(part=part.file, cause=error.cause))
            self._unexercised += filter(self._idle_outputs_fed_only_by, part.outputs)
        self._left_out += [_not_probed_warning(part, failures)] if failures else []
        self._unexercised += filter(self._idle_outputs_fed_only_by, failures)

    def results(self) -> ProbeResults:
        """Sum up, leaving out the layers whose errors cancel in the chain."""
        compensated, compensation = self._runner.compensated, self._compensation
        # Errors also cancel by chance, so a layer that is plainly wrong needs another change to undo it.
        for found, mismatch, is_accepted in self._undone_later:
            if mismatch.is_certain and not compensation.shares_an_output_with_a_change(found.tensor):
                self._add(found, is_accepted=is_accepted, doubt=mismatch)
            else:
                compensation.add_undoing([found.tensor])
        compensation.add_undoing(compensated.layers - compensated.rescaled)
        canceled = compensation.canceled(compensated.layers)
        wrong = [each for each in self._wrong if each.tensor not in canceled]
        doubtful = [(each, mismatch) for each, mismatch in self._doubtful if each.tensor not in canceled]
        accepted = [each for each in self._accepted if each.tensor not in canceled]
        changed = (each for each, mismatch in doubtful if not mismatch.is_rounding)
        others = [*wrong, *changed, *accepted]
        others = [each for each in others if not wrong or each.tensor != wrong[0].tensor]
        warnings = [each.warning() for each in others[:_MAX_NAMED]]
        if unnamed := [each.tensor for each in others[_MAX_NAMED:]]:
            layer_count = counted(len(unnamed), "more changed layer")
            warnings.append(ProbeWarning.MORE_LAYERS(layers=layer_count, tensors=quoted(unnamed)))
        return ProbeResults(
            blame=wrong[0].blame() if wrong else None,
            wrong_parts={each.part.file for each in wrong},
            unproven=list(self._unproven(doubtful)),
            is_all_rounding=not (wrong or self._left_out)
            and all(each.may_be_corrected_bias for each in accepted)
            and all(mismatch.is_rounding for _, mismatch in doubtful),
            warnings=warnings + self._left_out,
        )

    def _add_layer(self, part: Part, layer: Layer, *, feeds_only_idle: bool) -> bool:
        """Probe one layer, and tell whether it is known to be right on more than the sample's values."""
        setup, check = self._job.setup, LayerCheck(self._job, part, self._runner, layer)

        def difference(where: Message) -> _Difference:
            return _Difference(part, self._job.source.nodes[layer.main_node], layer.tensor, where)

        mismatch = check.mismatch_on_the_sample()
        if self._compensation.add_if_undoing(check, layer, is_in_doubt=bool(mismatch)):
            return True
        if mismatch and not (mismatch.is_certain or mismatch.is_rounding) and check.corrects_earlier_errors():
            mismatch = None
        # Measuring them runs the rest of the source, and few layers need that.
        effects = cache(lambda: self._effects(layer.changed_values))
        costly_bias = None if mismatch else self._costly_bias(check, layer)
        mismatch = mismatch or costly_bias or self._costly_clipping(check, layer, effects)
        if mismatch:
            found = difference(Differs.ON_SAMPLE(explanation=mismatch.reason))
            found = found._replace(may_be_corrected_bias=mismatch is costly_bias)
            self._runner.compensated.add(layer)
            # With this error in them, the outputs met the user's own limit on the user's own data.
            is_accepted = setup.has_own_limits and setup.has_given_inputs and not feeds_only_idle
            if not mismatch.is_rounding:
                self._compensation.add_differing(layer)
            if not (self._wrong or (is_accepted and check.has_same_ops)) and self._is_undone_later(effects):
                self._undone_later.append((found, mismatch, is_accepted))
                return True
            self._add(found, is_accepted=is_accepted, doubt=None if mismatch.is_certain else mismatch)
            if not is_accepted or check.has_same_ops:
                return False
        probe = LayerProbe(self._job, part, self._runner, layer, check)
        if condition := probe.first_differing_input():
            self._add(difference(Differs.ON_OTHER_VALUES(condition=condition)))
        elif probe.differs_at_other_sizes(self._edge_cases):
            self._add(difference(Differs.AT_OTHER_SIZES()))
        return probe.has_tried_enough

    def _add(self, found: _Difference, *, is_accepted: bool = False, doubt: Mismatch | None = None) -> None:
        """Record a difference: as accepted, as in `doubt`, or else as a fault."""
        names, job = (found.tensor, found.part.file, found.part.device), self._job
        if is_accepted or (found.tensor not in job.outputs and job.setup.tolerances.excuses(*names)):
            self._accepted.append(found)
        elif doubt is not None:
            self._doubtful.append((found, doubt))
        else:
            self._wrong.append(found)

    def _costly_bias(self, check: LayerCheck, layer: Layer) -> Mismatch | None:
        """Doubt a bias that passes for a corrected one, but that alone makes much of an output's error."""
        if (changed := check.slight_change()) is None:
            return None
        effects = self._effects({layer.tensor: changed})
        costly = [db for name, db in effects.items() if db < self._output_dbs[name] + NOTABLE_EFFECT_DB]
        return Mismatch(SampleError.COSTLY_BIAS(sqnr=min(costly)), is_certain=False) if costly else None

    def _costly_clipping(self, check: LayerCheck, layer: Layer, effects: _Effects) -> Mismatch | None:
        """Doubt a range that clips few values, but ones so large that they make most of the error."""
        if not check.is_too_noisy_for_preset or not self._runner.pairing.clipped_share(layer):
            return None
        for name, db in effects().items():
            if db < min(self._output_dbs[name] + EXPLAINS_MOST_DB, HARMLESS_DB):
                reason = SampleError.COSTLY_CLIPPING(sqnr=layer.own_error.db, effect=db)
                return Mismatch(reason, is_certain=False, is_rounding=True)
        return None

    def _effects(self, results: Values) -> dict[str, float]:
        """Return the SQNR of each output if only these results were wrong."""
        source = self._runner.source
        comparator = TensorComparator.over(source)
        return effect_on(source, results, list(self._output_dbs), comparator.sqnr_db) or {}

    def _is_undone_later(self, effects: _Effects) -> bool:
        """Tell whether a layer alone would harm an output far more than the whole chain does.

        Other layers then make up for it, as when a converter has moved a factor, even into another part.
        """
        # Below float32's own rounding, a difference between the two says nothing.
        dbs = {name: min(db, PROBE_SAME_DB) for name, db in self._output_dbs.items()}
        return any(effect + COMPENSATED_BY_DB <= dbs[name] for name, effect in effects().items())

    def _idle_outputs_fed_only_by(self, tensor: str) -> list[str]:
        """Return the outputs that a tensor feeds, if they are all idle."""
        producer = self._job.source.producer.get(tensor)
        return [name for name, nodes in self._feeding.items() if producer in nodes]

    def _has_drifted(self, part: Part, layer: Layer) -> bool:
        """Tell whether a layer, with the errors of its part before it, is outside the limits."""
        error, limits = self._runner.accumulated_error(layer), self._job.limits(layer.tensor, part)
        return error is None or error.db < (limits_for_a_layer(limits).min_sqnr or GROSS_ERROR_DB)

    def _unproven(self, doubtful: list[tuple[_Difference, Mismatch]]) -> Iterator[Message]:
        if tensors := list(dict.fromkeys(self._unexercised)):
            outputs = list(dict.fromkeys(itertools.chain(*map(self._idle_outputs_fed_only_by, tensors))))
            yield Unproven.IDLE_OUTPUT(outputs=quoted(outputs), listed=quoted(tensors, 3), tensors=tensors)
        setup = self._job.setup
        # A preset is too loose to stand for a probe.
        is_loose = not setup.has_own_limits and setup.tolerances.general.has_metric
        for warning in self._left_out if is_loose else ():
            yield Unproven.NOT_PROBED(warning=warning, remedy=self._remedy(is_rounding=False))
        for found, mismatch in doubtful:
            kind = Unproven.NOISY_LAYER if mismatch.is_rounding else Unproven.CHANGED_LAYER
            remedy = self._remedy(is_rounding=mismatch.is_rounding)
            yield kind(part=found.part.file, tensor=found.tensor, reason=mismatch.reason, remedy=remedy)

    def _remedy(self, *, is_rounding: bool) -> Message:
        """Say what the user has yet to give, for a layer in doubt to be settled."""
        setup = self._job.setup
        if setup.has_given_inputs:
            return Unproven.GIVE_LIMIT()
        return Unproven.GIVE_INPUTS() if setup.has_own_limits or is_rounding else Unproven.GIVE_BOTH()


def _not_probed_warning(part: Part, causes: dict[str, str]) -> Message:
    """Name the layers that could not be probed, by their results, and give the first one's cause."""
    return ProbeWarning.NOT_PROBED(
        part=part.file,
        tensors=list(causes),
        layers=counted(len(causes), "changed layer"),
        listed=quoted(causes),
        cause=next(iter(causes.values())),
    )
