"""Write a sliced model's nodes in their precisions: between Q and DQ nodes, or between Casts.

The model's inputs and outputs stay float32. A node keeps its name, and so does its result.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper

from onnx_seam.graph import protos
from onnx_seam.graph.editing import claim_name, remove_named, rename_reads, without_dead_nodes
from onnx_seam.graph.ops import CONVERTERS, DEQUANTIZE, QUANTIZE
from onnx_seam.graph.storage.model import Model, StoredWeight
from onnx_seam.graph.tensors import Array
from partitioner.precision.calibration import channel_axis
from partitioner.precision.formats import FP16, FP32, INTEGER_TYPES, W8A8, W8A16, Quantizer, Range, is_wider
from partitioner.precision.operators import NORMS
from partitioner.precision.recipe import Recipe
from partitioner.precision.weights import MAX_WEIGHT, MAX_WEIGHT_ON_CPU, least_scales

_FIRST_16_BIT_OPSET = 21  # before it, onnxruntime's own Q and DQ serve
_CONTRIB = "com.microsoft"
PrecisionOf = Callable[[int], str | None]  # None for a node that has none, or is on another device


class Target(NamedTuple):
    """What lowering must know of a device."""

    is_cpu: bool = False
    casts: bool = True  # False if it computes float32 nodes in float16 by itself
    scales: bool = True  # False if it has no Mul to scale channels with

    @property
    def max_weight(self) -> int:
        return MAX_WEIGHT_ON_CPU if self.is_cpu else MAX_WEIGHT


class Scaling(NamedTuple):
    """How an 8-bit product's input or result is evened out, by a Mul in its neighbour's wider precision."""

    divisors: Array
    precision: str


def input_scaling(recipe: Recipe, index: int, precision_of: PrecisionOf, target: Target) -> Scaling | None:
    """Return how a product's input is scaled, which it is only where it has to be converted anyway."""
    graph = recipe.typed.graph
    node, producer = graph.nodes[index], graph.producer.get(graph.reads[index][0])
    wider = None if producer is None else precision_of(producer)
    if not (wider and is_wider(wider, W8A8) and _can_scale(recipe, index, precision_of, target)):
        return None
    divisors = recipe.input_divisors(node.input[0], channel_axis(node), target.max_weight)
    return None if divisors is None else Scaling(divisors, wider)


def output_scaling(recipe: Recipe, index: int, precision_of: PrecisionOf, target: Target) -> Scaling | None:
    """Return how a product's result is scaled, which it is only if all its readers are wider."""
    graph = recipe.typed.graph
    if not _can_scale(recipe, index, precision_of, target):
        return None
    wider = {precision_of(reader) for reader in graph.successors(index)} - {None}
    if not wider or W8A8 in wider:
        return None
    divisors = recipe.output_divisors(graph.writes[index][0], channel_axis(graph.nodes[index]))
    return None if divisors is None else Scaling(divisors, next(p for p in (W8A16, FP16, FP32) if p in wider))


def _can_scale(recipe: Recipe, index: int, precision_of: PrecisionOf, target: Target) -> bool:
    is_product = recipe.operators.has_weight(recipe.typed.graph.nodes[index])
    return target.scales and is_product and precision_of(index) == W8A8


def lower_precision(
    model: Model, recipe: Recipe, precision_of: PrecisionOf, target: Target, *, only_weights: bool = False
) -> Model:
    """Return a slice of the recipe's graph with each node in its precision.

    With `only_weights`, an activation is rounded only where it is scaled, which is how a layer's own share
    of the error is measured.
    """
    return _Lowering(model, recipe, precision_of, target, only_weights).lowered()


class _Form(NamedTuple):
    """A tensor as nodes of one precision read it."""

    name: str
    precision: str = FP32
    quantizer: Quantizer | None = None


class _Lowering:
    """Goes through a model's nodes once, and adds a conversion wherever the precision changes."""

    def __init__(
        self, model: Model, recipe: Recipe, precision_of: PrecisionOf, target: Target, only_weights: bool
    ) -> None:
        self._model, self._recipe, self._precision_of, self._target = model, recipe, precision_of, target
        self._graph, self._operators, self._only_weights = recipe.typed.graph, recipe.operators, only_weights
        self._taken = protos.all_names(model.proto) | self._graph.producer.keys()
        self._outputs = {value.name for value in model.proto.graph.output}
        self._has_16_bits = protos.opset_of(model.proto) >= _FIRST_16_BIT_OPSET
        self._nodes: list[NodeProto] = []
        self._weights: list[StoredWeight] = []
        self._shared: dict[int, str] = {}  # the names of weights, by their identity in the recipe
        self._made: dict[str, _Form] = {}  # as the producer gives it
        self._converted: dict[tuple[object, ...], _Form] = {}

    def lowered(self) -> Model:
        source = self._model.proto
        for node in source.graph.node:
            start, index = len(self._nodes), self._graph.producer.get(protos.first_output(node))
            self._add(protos.copied(node), index)
            if index is not None:
                for added in self._nodes[start:]:
                    origins = (
                        self._recipe.conversions if added.op_type in CONVERTERS else self._recipe.origins
                    )
                    origins[protos.first_output(added)] = index
        if not (self._made or self._converted):
            return self._model
        proto = protos.copied_without_in_graph(source, "node")
        graph = proto.graph
        graph.node.extend(without_dead_nodes(self._nodes, self._outputs))
        read = self._outputs.union(*map(protos.reads, graph.node))
        unused = {tensor.name for tensor in graph.initializer} - read
        # Before IR 4 every weight is listed as an input. From then on, that would let a caller override it.
        remove_named(graph.input, unused | (self._graph.weights.keys() - self._graph.defaults.keys()))
        remove_named(graph.initializer, unused)
        halves = {name for name, form in self._made.items() if form.precision == FP16}
        remove_named(graph.value_info, halves | {value.name for value in graph.value_info} - read)
        proto.ir_version = max(proto.ir_version, 4)
        if _CONTRIB not in protos.opsets_of(proto) and any(node.domain == _CONTRIB for node in graph.node):
            proto.opset_import.append(helper.make_opsetid(_CONTRIB, 1))
        weights = (each for each in self._weights if each.tensor.name in read)
        return self._model.with_proto(proto).with_stored(weights, self._recipe.scratch)

    def _add(self, node: NodeProto, index: int | None) -> None:
        precision = self._as_written(None if index is None else self._precision_of(index))
        if index is not None and precision in INTEGER_TYPES and self._operators.has_weight(node):
            self._add_product(node, index, precision)
            return
        is_enclosed = index is not None and precision == FP32 and self._is_between_quantizers(index)
        if index is not None and is_enclosed and self._precision_of(index) == FP16:
            precision, is_enclosed = FP16, False
        positions = [] if precision == FP32 else self._operators.operands(node, precision)
        if node.op_type in NORMS and precision in INTEGER_TYPES:
            forms = self._norm_operands(node, precision)
        else:
            is_product = node.op_type == "MatMul" and precision in INTEGER_TYPES
            weights = set(filter(self._operators.is_weight, node.input if is_product else ()))
            operands = ((at, node.input[at]) for at in positions)
            forms = {at: self._read(name, W8A8 if name in weights else precision) for at, name in operands}
        others = {name for at, name in enumerate(node.input) if at not in forms}
        others.update(set(protos.reads(node)) - set(node.input))
        rename_reads([node], {name: self._real(name) for name in sorted(others) if name in self._made})
        for at, form in forms.items():
            node.input[at] = form.name
        kept = forms[0].quantizer if forms and self._operators.keeps_scale(node) else None
        self._nodes.append(node)
        for at in range(len(node.output)) if precision != FP32 else ():
            self._write(node, at, precision, kept)
        if is_enclosed and self._operators.has_weight(node):
            result, node.output[0] = node.output[0], self._name(f"{node.output[0]}_float32")
            self._node("Sum", [node.output[0]], result)

    def _is_between_quantizers(self, index: int) -> bool:
        """Tell whether a float node would look like a quantised one, which a runtime would then make of it.

        Casts keep it in float16. A product stays in float32 if a Sum of its one result follows.
        """
        graph, operators = self._graph, self._operators
        made_by = [
            graph.producer.get(name) for name in operators.activations([index]) if name in graph.reads[index]
        ]
        neighbors = [*made_by, *graph.successors(index)]
        return (
            self._precision_of(index) is not None
            and operators.has_form(index, FP16, is_on_cpu=False)
            and bool(graph.successors(index))
            and all(at is not None and self._precision_of(at) in INTEGER_TYPES for at in neighbors)
        )

    def _add_product(self, node: NodeProto, index: int, precision: str) -> None:
        recipe, axis, name = self._recipe, channel_axis(node), node.output[0]
        rank = len(recipe.typed.types[node.input[1]].shape or ())
        before = input_scaling(recipe, index, self._precision_of, self._target)
        after = output_scaling(recipe, index, self._precision_of, self._target)
        data = self._divided(node, before, rank) if before else self._read(node.input[0], precision)
        scale = (data.quantizer or recipe.quantizer(node.input[0], precision)).scale
        of_input, of_result = (None if each is None else each.divisors for each in (before, after))
        stored = recipe.product_weights(node, scale, of_input, of_result, self._target.max_weight)
        zeros = np.zeros(len(stored.scales), np.int8)
        inputs = [
            data.name,
            self._dequantized(node.input[1], stored.weight, stored.scales, zeros, stored.axis),
        ]
        if stored.bias is not None:
            stem = next(filter(None, node.input[2:]), f"{name}_bias")
            scales, bias = stored.scales * np.float32(scale), recipe.constant(stored.bias)
            inputs.append(self._dequantized(stem, bias, scales, zeros.astype(np.int32), 0))
        node.input[:] = inputs
        self._nodes.append(node)
        if after is None:
            self._write(node, 0, precision)
            return
        stem = node.output[0] = self._name(f"{name}_scaled")
        wider = self._as_written(after.precision)
        quantizer = partial(recipe.divided_quantizer, name, axis, after.divisors)
        narrow = self._round_trip(stem, stem, quantizer(W8A8))
        widened = self._convert(stem, narrow, wider, quantizer)
        factors = self._factors(f"{name}_factors", after.divisors, rank, wider)
        multiply = self._node("Mul", [widened.name, factors], name, f"{protos.label(node)}_rescale")
        if wider != FP32:
            self._write(multiply, 0, wider)

    def _divided(self, product: NodeProto, scaling: Scaling, rank: int) -> _Form:
        """Return a product's input in 8 bits, with its channels divided first."""
        name, axis, wider = product.input[0], channel_axis(product), self._as_written(scaling.precision)
        quantizer = partial(self._recipe.divided_quantizer, name, axis, scaling.divisors)
        if (key := (name, "divided", axis)) not in self._converted:
            factors = self._factors(f"{name}_smoothing", 1 / scaling.divisors, rank, wider)
            stem = self._name(f"{name}_smoothed")
            self._node("Mul", [self._read(name, wider).name, factors], stem)
            form = self._round_trip(stem, stem, quantizer(wider)) if wider == W8A16 else _Form(stem, wider)
            self._converted[key] = self._convert(stem, form, W8A8, quantizer)
        return self._converted[key]

    def _factors(self, stem: str, values: Array, rank: int, precision: str) -> str:
        """Add a constant with a value for each channel of a product whose weight has this rank."""
        values = values.reshape(-1, *(1,) * (rank - 2))
        if precision not in INTEGER_TYPES:
            return self._constant(stem, values.astype(np.float16 if precision == FP16 else np.float32))
        quantizer = Quantizer.covering(Range.of(values), precision)
        return self._per_tensor(stem, self._recipe.constant(quantizer.quantized(values)), quantizer)

    def _norm_operands(self, node: NodeProto, precision: str) -> dict[int, _Form]:
        """Only an unsigned gain of 8 bits, and a bias of 32, suit every one of Qualcomm's chips."""
        recipe = self._recipe
        forms = {0: self._read(node.input[0], precision), 1: self._read(node.input[1], W8A8)}
        for name in filter(None, node.input[2:]):
            data, bias = forms[0].quantizer or recipe.quantizer(node.input[0], precision), recipe.array(name)
            scale = max(data.scale * recipe.quantizer(node.input[1], W8A8).scale, least_scales(bias, 1).max())
            integers = recipe.constant(np.rint(bias / scale).astype(np.int32))
            forms[2] = _Form(
                self._dequantized(name, integers, np.array(scale, np.float32), np.array(0, np.int32))
            )
        return forms

    def _read(self, name: str, precision: str) -> _Form:
        """Return a tensor in a precision, converting it if that has not been done."""
        if (key := (name, precision)) not in self._converted:
            if precision != FP32 and self._operators.is_weight(name):
                form = self._weight(name, precision)
            elif self._only_weights and precision in INTEGER_TYPES:
                form = _Form(name)
            else:
                made = self._made.get(name, _Form(name))
                form = self._convert(name, made, precision, partial(self._recipe.quantizer, name))
            self._converted[key] = form
        return self._converted[key]

    def _real(self, name: str) -> str:
        return self._read(name, FP32).name

    def _convert(
        self, stem: str, form: _Form, precision: str, quantizer: Callable[[str], Quantizer]
    ) -> _Form:
        if form.precision == precision:
            return form
        name = form.name
        if form.precision == FP16:
            name = self._node("Cast", [name], self._name(f"{stem}_float32"), to=TensorProto.FLOAT).output[0]
        if precision == FP16:
            name = self._node("Cast", [name], self._name(f"{stem}_float16"), to=TensorProto.FLOAT16).output[0]
        if precision not in INTEGER_TYPES:
            return _Form(name, precision)
        if (narrow := form.quantizer) and precision == W8A16:  # which then holds each value exactly
            return self._round_trip(stem, name, Quantizer(W8A16, narrow.scale / 256, narrow.zero_point * 256))
        return self._round_trip(stem, name, quantizer(precision))

    def _write(self, node: NodeProto, at: int, precision: str, quantizer: Quantizer | None = None) -> None:
        """Round a node's result. One that is an output gives its name to the conversion back to float32."""
        name = node.output[at]
        if not name or (self._only_weights and precision in INTEGER_TYPES):
            return
        if is_output := name in self._outputs:
            node.output[at] = self._name(
                f"{name}_{'float16' if precision == FP16 else 'QuantizeLinear_Input'}"
            )
        if precision == FP16:
            self._made[name] = _Form(node.output[at], FP16)
            if is_output:
                self._node("Cast", [node.output[at]], name, to=TensorProto.FLOAT)
                self._converted[name, FP32] = _Form(name)
        else:
            quantizer = quantizer or self._recipe.quantizer(name, precision)
            self._made[name] = self._round_trip(name, node.output[at], quantizer, name if is_output else None)

    def _round_trip(self, stem: str, source: str, quantizer: Quantizer, result: str | None = None) -> _Form:
        parameters = self._parameters(stem, *_arrays_of(quantizer))
        domain, integers = self._domain(quantizer.dtype), self._name(f"{stem}_QuantizeLinear_Output")
        result = result or self._name(f"{stem}_DequantizeLinear_Output")
        self._node(QUANTIZE, [source, *parameters], integers, f"{stem}_QuantizeLinear", domain=domain)
        self._node(DEQUANTIZE, [integers, *parameters], result, f"{stem}_DequantizeLinear", domain=domain)
        return _Form(result, quantizer.precision, quantizer)

    def _weight(self, name: str, precision: str) -> _Form:
        """Store a constant operand as an activation of that precision would be."""
        recipe, name = self._recipe, self._recipe.tied_weight(name)
        if precision == FP16:
            with np.errstate(over="ignore"):
                halves = recipe.stored((name, FP16), lambda: recipe.array(name).astype(np.float16))
            return _Form(self._shared_initializer(f"{name}_float16", halves), FP16)
        quantizer = recipe.quantizer(name, precision)
        integers = recipe.stored((name, precision), lambda: quantizer.quantized(recipe.array(name)))
        return _Form(self._per_tensor(name, integers, quantizer), precision, quantizer)

    def _per_tensor(self, stem: str, integers: StoredWeight, quantizer: Quantizer) -> str:
        return self._dequantized(stem, integers, *_arrays_of(quantizer))

    def _dequantized(
        self, stem: str, integers: StoredWeight, scale: Array, zero_point: Array, axis: int | None = None
    ) -> str:
        inputs = [
            self._shared_initializer(f"{stem}_quantized", integers),
            *self._parameters(stem, scale, zero_point),
        ]
        result, domain = self._name(f"{stem}_DequantizeLinear_Output"), self._domain(zero_point.dtype)
        self._node(DEQUANTIZE, inputs, result, f"{stem}_DequantizeLinear", domain=domain, axis=axis)
        return result

    def _parameters(self, stem: str, scale: Array, zero_point: Array) -> list[str]:
        return [self._constant(f"{stem}_scale", scale), self._constant(f"{stem}_zero_point", zero_point)]

    def _constant(self, stem: str, values: Array) -> str:
        return self._initializer(stem, self._recipe.constant(values))

    def _shared_initializer(self, stem: str, weight: StoredWeight) -> str:
        """Add a weight only once, however many layers are tied to it."""
        if id(weight) not in self._shared:
            self._shared[id(weight)] = self._initializer(stem, weight)
        return self._shared[id(weight)]

    def _initializer(self, stem: str, weight: StoredWeight) -> str:
        tensor = protos.copied(weight.tensor)
        tensor.name = self._name(stem)
        self._weights.append(weight._replace(tensor=tensor))
        return str(tensor.name)

    def _node(self, op: str, inputs: list[str], output: str, stem: str = "", **attributes: Any) -> NodeProto:
        self._nodes.append(
            helper.make_node(op, inputs, [output], self._name(stem or f"{output}_{op}"), **attributes)
        )
        return self._nodes[-1]

    def _name(self, stem: str) -> str:
        return claim_name(stem, self._taken)

    def _domain(self, dtype: object) -> str | None:
        return _CONTRIB if dtype == np.uint16 and not self._has_16_bits else None

    def _as_written(self, precision: str | None) -> str:
        return FP32 if precision is None or (precision == FP16 and not self._target.casts) else precision


def _arrays_of(quantizer: Quantizer) -> tuple[Array, Array]:
    return np.array(quantizer.scale, np.float32), np.array(quantizer.zero_point, quantizer.dtype)
