"""After a pass, try each changed layer by itself, since the samples may never have told it apart."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator

import numpy as np
from onnx import NodeProto

from onnx_seam.chain.parts import Finding, Part
from onnx_seam.chain.subgraphs import SubgraphRunner
from onnx_seam.compare.comparator import TensorComparator
from onnx_seam.compare.measurement import measure_converted
from onnx_seam.compare.numerics import magnitude_of, power_of, to_float64
from onnx_seam.compare.runs import Sample
from onnx_seam.compare.thresholds import (
    GROSS_ERROR_DB,
    MISROUNDED_STEPS,
    NOISY_INT8_LAYER_DB,
    PROBE_FLOAT_DB,
    PROBE_HALF_DB,
    PROBE_NEGLIGIBLE,
    PROBE_SAME_DB,
    PROBE_STABLE_DB,
    PROBE_WORSE_DB,
)
from onnx_seam.compare.tolerances import Limits
from onnx_seam.graph import protos
from onnx_seam.graph.index import Graph
from onnx_seam.graph.ops import CONVERTERS
from onnx_seam.graph.quantization import (
    INTEGER_PRODUCTS,
    QuantOperands,
    QuantParams,
    plain_op,
    quant_operands,
)
from onnx_seam.graph.tensors import Array, Value, Values, array_dtype, dtype_of, is_float
from onnx_seam.sensitivity.pairing import Layer, Pairing
from onnx_seam.util.errors import LoadError, RunError
from onnx_seam.util.messages import Kind, Message, counted, quoted
from onnx_seam.util.progress import with_progress
from verifier.diagnosis.layer_walk import LayerWalk, Sides, changed_names
from verifier.diagnosis.probe_inputs import is_strided, stimuli, thresholds_of
from verifier.job.job import Job
from verifier.samples.lookup_tables import ChangedRows

_MOST_NAMED = 5
_MOST_WIDENINGS = 8
_MOST_SETTINGS = 8
# A rewrite may rely on the range of these, so a probe starts before them.
_BOUNDED = frozenset("Relu Sigmoid HardSigmoid Softmax Tanh Clip Abs Exp Sqrt Softplus Erf Sign".split())
_PRODUCTS = ("Conv", "MatMul", "Gemm")
_UNSCALED = (*_PRODUCTS, *CONVERTERS, "Add", "Relu", "Clip")  # none of these is folded into a weight
_ENTERING = (*CONVERTERS, "DynamicQuantizeLinear")


class ProbeWarning(Kind):
    """What probing found."""

    LAYER = "in {part}, the {op} node {node!r}, which makes {tensor!r}, differs from the source's {where}"
    MORE_LAYERS = "{layers} differ as well, at {tensors}"


class Differs(Kind):
    """On which values a layer differs from the source's."""

    ON_SAMPLE = "on a sample's own values, though the limits are met: {explanation}"
    ON_OTHER_VALUES = "{condition}, which no sample reached"
    IN_ROWS = "for these rows of {table!r}: {rows}"


def probe_changes(
    job: Job, sample: Sample, changes: list[Finding], tables: list[ChangedRows]
) -> list[Message]:
    """Return a warning for each layer that differs from the source's, saying for which values."""
    walk, changed = LayerWalk(Sides(job, sample.baseline), sample), {change.part for change in changes}
    found: dict[str, Message] = {}
    for part in job.parts:
        if part.file not in changed:
            continue
        with contextlib.suppress(LoadError, RunError):  # a source that cannot be run in pieces
            layers = walk.layers(part, sample.baseline, changed_names(part, changes))
            for layer in with_progress(layers, f"Probing the changed layers of {part.file}", 0):
                if difference := _Probe(job, part, walk, layer).difference():
                    node = job.source.nodes[layer.node]
                    found[layer.tensor] = ProbeWarning.LAYER(
                        part=part.file,
                        op=node.op_type,
                        node=protos.label(node),
                        tensor=layer.tensor,
                        where=difference,
                    )
    names = [name for name in found if name not in walk.compensated.cleared]
    warnings = [*_row_warnings(job, tables), *(found[name] for name in names[:_MOST_NAMED])]
    if others := names[_MOST_NAMED:]:
        warnings.append(
            ProbeWarning.MORE_LAYERS(
                layers=counted(len(others), "more changed layer"), tensors=quoted(others)
            )
        )
    return warnings


def _row_warnings(job: Job, tables: list[ChangedRows]) -> Iterator[Message]:
    for rows in tables:
        node, table = rows.lookup.node, rows.lookup.table
        limits = _for_one_layer(job.limits(node.output[0], rows.part))
        if rows.ours is None or measure_converted(rows.ours, rows.theirs, limits).status == "fail":
            numbers = ", ".join(
                [*map(str, sorted(rows.numbers[:6])), *(["..."] if len(rows.numbers) > 6 else [])]
            )
            where = Differs.IN_ROWS(table=table, rows=numbers)
            yield ProbeWarning.LAYER(
                part=rows.part.file,
                op=node.op_type,
                node=protos.label(node),
                tensor=node.output[0],
                where=where,
            )


def _for_one_layer(limits: Limits) -> Limits:
    """Limits that only the outputs can answer for, or that are in their units, say little about a layer."""
    if limits.min_sqnr is not None or limits.min_cosine is not None:
        return Limits(min_sqnr=limits.min_sqnr, min_cosine=limits.min_cosine)
    return Limits(min_sqnr=GROSS_ERROR_DB) if limits.given() else Limits(min_sqnr=PROBE_FLOAT_DB)


class _Probe:
    def __init__(self, job: Job, part: Part, walk: LayerWalk, layer: Layer) -> None:
        self._job, self._part, self._walk, self._layer = job, part, walk, layer
        self._pairing: Pairing = walk.pairing
        self._limits = _for_one_layer(job.limits(layer.tensor, part))
        self._least_db = (
            GROSS_ERROR_DB if layer.is_quantized else PROBE_HALF_DB if layer.half else self._limits.min_sqnr
        )

    def difference(self) -> Message | None:
        layer = self._layer
        if layer.failure is not None:
            return None  # the part ran as a whole, so it is the cutting that this op cannot bear
        if layer.own.db < PROBE_SAME_DB and (explanation := self._on_the_sample()):
            self._walk.compensated.hear(layer)
            return Differs.ON_SAMPLE(explanation=explanation)
        # A quantiser is made for the range of real values, and is meant to clip all others.
        if layer.is_quantized:
            return None
        is_same_kind = _recipe(self._job.source, layer.theirs) == _recipe(self._part.graph, layer.ours)
        most = None
        if is_same_kind and set(layer.reads.values()) == set(layer.starts):
            # Only a large weight can still hide a change, in a channel that the sample left idle.
            weights = (self._part.graph.array(n) for at in layer.ours for n in self._part.graph.reads[at])
            has_large = any(weight is not None and weight.size > _MOST_SETTINGS for weight in weights)
            most = 0 if not has_large else 1 if layer.own.db < PROBE_SAME_DB else None
        words = self._on_other_values(most) if most != 0 else None
        return Differs.ON_OTHER_VALUES(condition=words) if words else None

    def _on_the_sample(self) -> str | None:
        layer, least = self._layer, self._least_db
        is_noisy = layer.is_quantized and GROSS_ERROR_DB <= layer.own.db < NOISY_INT8_LAYER_DB
        if is_noisy and is_misrounded(self._job.source, self._part.graph, layer):
            return f"its SQNR is {layer.own.db:.3g} dB, and its weight is not the source's, rounded"
        if least is not None and layer.own.db >= least:
            return None
        judge = TensorComparator(self._job.source, self._walk.source.__getitem__)
        metrics = judge.measure(
            layer.tensor, layer.got, layer.ref, self._limits if least is None else Limits(min_sqnr=least)
        )
        if metrics.status != "fail":
            return None
        return (
            metrics.explanation
            if layer.own.db == -math.inf
            else f"its SQNR is {metrics.least_sqnr_db:.3g} dB"
        )

    def _on_other_values(self, most: int | None) -> str | None:
        extent = self._extent()
        if extent is None:
            return None
        theirs, ours, reads = extent
        source, layer = self._job.source, self._layer
        values = self._walk.source.get(reads.values())
        nodes = [*(source.nodes[at] for at in theirs), *(self._part.graph.nodes[at] for at in ours)]
        has_open_sizes = any(
            not isinstance(size, int)
            for spec in self._job.setup.specs.values()
            for size in (spec.shape or ())[1:]
        )
        types = self._walk.source.subgraphs.types if has_open_sizes and is_strided(nodes) else {}
        shapes = {name: types[name].shape for name in values if name in types}
        run = _BothSides(self._pairing, layer, theirs, ours, list(reads))
        sides = (thresholds_of(source, theirs), thresholds_of(self._part.graph, ours))
        moved = sorted(set(map(_roughly, sides[0])).symmetric_difference(map(_roughly, sides[1])))
        others = stimuli(values, nodes, moved, bool(layer.half), shapes)
        for words, other in itertools.islice(others, most):
            with contextlib.suppress(LoadError, RunError):
                if self._differs(run, other):
                    return words
        return None

    def _extent(self) -> tuple[list[int], list[int], dict[str, str]] | None:
        """Widen the layer until both sides start from the same tensors, and those may hold any value."""
        source, pairing, layer = self._job.source, self._pairing, self._layer
        inputs = {*self._part.inputs, *self._part.defaults}
        stops = {own: name for own, name in pairing.pairs.items() if name != layer.tensor}
        for _ in range(_MOST_WIDENINGS):
            theirs, their_reads = self._walk.source.subgraphs.nodes_making(
                [layer.tensor], set(stops.values())
            )
            ours, our_reads = pairing.part.nodes_making([layer.end.made, layer.end.last], stops)
            reads = {own: stops[own] for own in our_reads if own in stops}
            odd = set(their_reads).symmetric_difference(reads.values())
            bounded = {
                name for name in their_reads if getattr(source.producer_node(name), "op_type", "") in _BOUNDED
            }
            passed = [own for own, name in stops.items() if name in odd | bounded and own not in inputs]
            if not passed:
                return None if odd or len(reads) < len(our_reads) else (theirs, ours, reads)
            for own in passed:
                del stops[own]
        return None

    def _differs(self, run: _BothSides, values: Values) -> bool:
        layer = self._layer
        ref, got = run.theirs(values), run.ours(values)
        if not is_float(dtype_of(ref)) or np.shape(got) != np.shape(ref) or dtype_of(got) != dtype_of(ref):
            return power_of(got, ref).db < PROBE_FLOAT_DB and self._is_steady(
                run, values, ref, power_of(got, ref).db
            )
        if np.isnan(ref).any():
            return False  # the source was not made for such values
        counts = np.isfinite(ref) & (np.isfinite(got) if layer.half else True)
        if (
            np.any(counts & (got == 0) & (ref != 0))
            and not np.any(got)
            and _divides(self._job.source, layer.tensor)
        ):
            return True  # a lost epsilon
        power = power_of(got[counts], ref[counts])
        # An error that was excused on the sample, as a saturated Sigmoid's is, sets no standard.
        was_excused = self._least_db is not None and layer.own.db < self._least_db
        least = min(
            PROBE_HALF_DB if layer.half else PROBE_FLOAT_DB,
            self._limits.min_sqnr or math.inf,
            math.inf if was_excused else layer.own.db - PROBE_WORSE_DB,
        )
        negligible = (PROBE_NEGLIGIBLE * magnitude_of(layer.ref).magnitude) ** 2 * counts.sum()
        return bool(
            power.db < least and power.noise > negligible and self._is_steady(run, values, ref, power.db)
        )

    def _is_steady(self, run: _BothSides, values: Values, ref: Value, error_db: float) -> bool:
        """Where the source itself swings on a change in the last digits, a difference proves nothing."""
        nudge = 1e-3 if self._layer.half else 1e-6
        nudged = {
            name: np.asarray(
                to_float64(value) * (1 + nudge * np.cos(np.arange(value.size))).reshape(value.shape),
                value.dtype,
            )
            for name, value in values.items()
            if is_float(dtype_of(value))
        }
        again = run.theirs(values | nudged)
        if is_float(dtype_of(ref)) and np.shape(again) == np.shape(ref):
            again, ref = again[np.isfinite(ref)], ref[np.isfinite(ref)]
        return power_of(again, ref).db >= max(error_db, 0) + PROBE_STABLE_DB


class _BothSides:
    """Runs one layer of each side on the source's tensors."""

    def __init__(
        self, pairing: Pairing, layer: Layer, theirs: list[int], ours: list[int], reads: list[str]
    ) -> None:
        self._pairing, self._layer, self._theirs, self._ours, self._reads = (
            pairing,
            layer,
            theirs,
            ours,
            reads,
        )

    def theirs(self, values: Values) -> Value:
        return self._run(self._pairing.source.subgraphs, self._theirs, values, self._layer.tensor)

    def ours(self, values: Values) -> Value:
        name = self._layer.end.last
        made = self._run(self._pairing.part, self._ours, self._pairing.feeds(self._reads, values), name)
        return self._pairing.real(name, made, dtype_of(self._layer.ref))

    def _run(self, side: SubgraphRunner, nodes: list[int], feeds: Values, output: str) -> Value:
        return side.runner(nodes, feeds, [output]).run(feeds, self._pairing.source.seed)[output]


def _divides(graph: Graph, name: str) -> bool:
    """Tell whether a tensor, or its root, is something that must not be 0."""
    for node in (graph.nodes[index] for index in graph.readers.get(name, ())):
        if node.op_type in ("Reciprocal", "Log") or (node.op_type == "Div" and node.input[1] == name):
            return True
        if node.op_type in ("Sqrt", "Cast", "Expand") and _divides(graph, node.output[0]):
            return True
    return False


def _recipe(graph: Graph, nodes: list[int]) -> list[object]:
    """Outline a layer by its ops and settings. If only large weights differ, any wide values show it."""

    def operand(name: str) -> object:
        value = graph.array(name) if name else None
        if value is None or value.size > _MOST_SETTINGS or value.dtype == object:
            return bool(name), value is None
        return [_roughly(item) if is_float(dtype_of(value)) else item for item in value.ravel().tolist()]

    working = (graph.nodes[at] for at in nodes if at not in graph.constant)
    return [
        (
            node.op_type,
            sorted(item.SerializeToString() for item in node.attribute),
            list(map(operand, node.input)),
        )
        if not protos.domain_of(node) and next(protos.bodies(node), None) is None
        else object()
        for node in working
        if node.op_type not in CONVERTERS or _changes_kind(node)
    ]


def _roughly(number: float) -> float:
    """Round to float16's digits, but not to its range."""
    fraction, exponent = math.frexp(number)
    return math.ldexp(float(np.float16(fraction)), exponent)


def _changes_kind(node: NodeProto) -> bool:
    return node.op_type == "Cast" and not is_float(protos.attribute(node, "to", 0))


def is_misrounded(source: Graph, part: Graph, layer: Layer) -> bool:
    """Return False too where the two weights need not agree, as after a fold."""
    theirs, ours = _product(source, layer.theirs), _product(part, layer.ours)
    if theirs is None or ours is None or part.origin(ours.input[0], _ENTERING) not in layer.reads:
        return False
    if any(source.nodes[at].op_type not in _UNSCALED for at in layer.theirs if at not in source.constant):
        return False
    name = part.origin(ours.input[3 if ours.op_type.startswith("Q") else 1], ("DequantizeLinear",))
    stored, weight = part.array(name), source.array(theirs.input[1])
    if stored is None or weight is None or stored.dtype not in (np.int8, np.uint8):
        return False
    if protos.attribute(ours, "transB", 0) != protos.attribute(theirs, "transB", 0):
        weight = weight.T
    quantization = _quantization(part, ours, name, layer)
    if quantization is None or weight.shape != stored.shape or not is_float(array_dtype(weight)):
        return False
    try:
        steps: Array = quantization.stored(weight, array_dtype(stored)).astype(np.float32) - stored
    except ValueError:  # the constant that was taken for a scale has another shape
        return False
    return bool(np.mean(np.square(steps)) > MISROUNDED_STEPS**2)


def _product(graph: Graph, nodes: list[int]) -> NodeProto | None:
    found = [graph.nodes[at] for at in nodes if plain_op(graph.nodes[at].op_type) in _PRODUCTS]
    return found[0] if len(found) == 1 and protos.attribute(found[0], "alpha", 1) == 1 else None


def _quantization(part: Graph, product: NodeProto, weight: str, layer: Layer) -> QuantParams | None:
    operands = quant_operands(part, weight)
    if product.op_type in INTEGER_PRODUCTS:
        # Its weight's scale comes in later, through the only Mul that reads a constant.
        products = (part.nodes[at] for at in layer.ours if part.nodes[at].op_type == "Mul")
        scales = [name for node in products for name in node.input if part.is_constant(name)]
        axis = -1 if product.op_type == "MatMulInteger" else 0
        operands = QuantOperands(scales[0], "".join(product.input[3:]), axis) if len(scales) == 1 else None
    elif product.op_type == "QGemm" and operands and not protos.attribute(product, "transB", 0):
        operands = operands._replace(axis=-1)
    if operands is None or any(name and part.array(name) is None for name in operands[:2]):
        return None
    return operands.read(part, lambda _: None)
