"""Follow boundary tensors that a compiler converted: to int8, say, or to channels last.

Between two parts a tensor passes as it is whenever it fits, just as it will in an application. So a
reader that assumes another scale or order than the maker's gets wrong values here too.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnx_seam.chain.parts import Part
from onnx_seam.compare.comparator import TensorComparator
from onnx_seam.compare.numerics import is_identical, with_filler_restored
from onnx_seam.graph.encoding import (
    PLAIN,
    Encoding,
    Permutation,
    may_be_quantized,
    moves_channels,
    order_on_entering,
    order_on_leaving,
    quant_params_of,
)
from onnx_seam.graph.index import Graph
from onnx_seam.graph.quantization import quant_operands
from onnx_seam.graph.tensors import (
    Array,
    Fetch,
    TensorSpec,
    Value,
    Values,
    cast_if_compatible,
    dtype_name,
    dtype_of,
    half_type_in_cast,
    is_float,
)
from onnx_seam.util.messages import Diagnostics, Kind


class BoundaryWarning(Kind):
    """A tensor that an application cannot pass on as it is."""

    CONVERTED = (
        "{part} {verb} {tensor!r} {how}: it was converted for this run, and your application must do the same"
    )


class BoundaryEncodings:
    """Follows the encodings of one sample's boundary tensors, and warns of each that had to be converted."""

    def __init__(
        self,
        source: Graph,
        parts: list[Part],
        fetch: Fetch,
        encodings: Mapping[str, Encoding] | None = None,
        *,
        may_differ: bool = True,
    ) -> None:
        """Start from the `encodings` of a loop's state. Unless they `may_differ`, all are the source's."""
        self._source, self._parts, self._fetch, self._may_differ = source, parts, fetch, may_differ
        self._comparator = TensorComparator(source, fetch)
        self.encodings = dict(encodings or {})  # of the tensors that are not as the source has them
        self.diagnostics = Diagnostics()

    def of_output(self, part: Part, name: str, ref: Value, made: Values) -> Encoding | None:
        """Return the encoding of a part's output, or None if it is the source's. `made` may be empty."""
        if not isinstance(ref, np.ndarray) or not self._may_differ:
            return None
        dtype = dtype_of(made.get(name)) or part.outputs[name].dtype
        order = self._changed_order(part, name, ref, made.get(name))
        if order is None and dtype == dtype_of(ref) and not may_be_quantized(dtype):
            return None
        if _has_scale_at_run_time(part, name, dtype) and is_identical(made.get(name, ref), ref):
            return None

        def fetch(wanted: str) -> Value:
            if wanted in made:
                return made[wanted]
            return self._fetch(wanted) if self._source.has_tensor(wanted) else None

        quantization = quant_params_of(part.graph, name, dtype, fetch)
        if quantization is None and dtype == dtype_of(ref):
            return (
                Encoding(self._comparator.source_encoding(name, ref).quantization, order) if order else None
            )
        return Encoding(quantization, order)

    def error_free_outputs(self, part: Part, ref: Values, made: Values) -> Values:
        """Return the source's values as the part would give them out, if it made no error."""
        return {name: self._error_free(part, name, ref[name], made) for name in part.outputs if name in ref}

    def _error_free(self, part: Part, name: str, ref: Value, made: Values) -> Value:
        """Encode one of the source's values as the part gives it out, and record that encoding."""
        # With a scale that is computed at run time, the source's integers go with the source's scale.
        dtype = part.outputs[name].dtype
        encoding = (
            None if _has_scale_at_run_time(part, name, dtype) else self.of_output(part, name, ref, made)
        )
        if encoding is None or (
            encoding == self._comparator.source_encoding(name, ref)
            and (encoding == PLAIN or dtype == dtype_of(ref))
        ):
            return _with_filler_of(made.get(name), ref)
        self.encodings[name] = encoding
        if name in self._source.outputs:
            self._warn(part, "gives", name, _change(encoding, dtype, dtype_of(ref)))
        return encoding.encoded(self._comparator.source_encoding(name, ref).decoded(ref), dtype)

    def converted_inputs(self, part: Part, values: Mapping[str, Value]) -> Values:
        """Return the part's inputs among `values`, each converted if it does not fit as it is."""
        specs = part.all_inputs
        return {
            name: self._converted(part, name, values[name], specs[name]) for name in specs if name in values
        }

    def _converted(self, part: Part, name: str, value: Value, spec: TensorSpec) -> Value:
        """Re-encode a value whose dtype or layout the part does not take. Leave it if nothing would fit."""
        if not isinstance(value, np.ndarray) or spec.inner is not None or not self._may_differ:
            return value
        is_retyped = dtype_of(value) != spec.dtype and not half_type_in_cast(value, spec.dtype)
        if not is_retyped and spec.accepts(value.shape):
            return value
        held = self.encodings.get(name) or self._source_encoding(name, value)
        real = held.decoded(value)
        orders = [held.order, None, order_on_entering(part.graph, name)]
        fitting = [
            order
            for order in orders
            if (order in (held.order, None) or moves_channels(order or ())) and _fits(spec, real, order)
        ]
        if _has_scale_at_run_time(part, name, spec.dtype) and is_retyped:
            return value
        quantization = quant_params_of(part.graph, name, spec.dtype, lambda _: None)
        wanted = Encoding(quantization if is_float(dtype_of(real)) else None, next(iter(fitting), None))
        if not fitting or (held.quantization and not wanted.quantization and not is_float(spec.dtype)):
            return value
        self._warn(part, "takes", name, _change(wanted, spec.dtype, dtype_of(value), held.order))
        return wanted.encoded(real, spec.dtype)

    def _source_encoding(self, name: str, value: Array) -> Encoding:
        return self._comparator.source_encoding(name, value) if self._source.has_tensor(name) else PLAIN

    def _warn(self, part: Part, verb: str, name: str, how: str) -> None:
        self.diagnostics.warn(BoundaryWarning.CONVERTED(part=part.file, verb=verb, tensor=name, how=how))

    def _changed_order(self, part: Part, name: str, ref: Array, got: Value) -> Permutation | None:
        """Return the order to which a compiler changed an output's axes, if it did.

        A last Transpose is such a change if the readers undo it, or if it plainly moves the channels.
        """
        order = order_on_leaving(part.graph, name)
        if order is None or len(order) != ref.ndim or order == order_on_leaving(self._source, name):
            return None
        readers = [other.graph for other in self._parts if name in other.inputs]
        is_undone = readers and all(order_on_entering(reader, name) == order for reader in readers)
        if is_undone and name not in self._source.outputs and order_on_entering(self._source, name) != order:
            return order
        spec = part.outputs[name] if got is None else TensorSpec(0, np.shape(got))
        is_plain_to_see = not spec.accepts(ref.shape) or (not readers and self._takes_input_in(order))
        return order if moves_channels(order) and _fits(spec, ref, order) and is_plain_to_see else None

    def _takes_input_in(self, order: Permutation) -> bool:
        """Tell whether a part takes one of the model's inputs in this order.

        That settles the layout of an output whose sizes are all alike.
        """
        return any(
            order_on_entering(part.graph, name) == order and not spec.accepts(np.shape(self._fetch(name)))
            for part in self._parts
            for name, spec in part.inputs.items()
            if name in self._source.inputs
        )


def _fits(spec: TensorSpec, real: Array, order: Permutation | None) -> bool:
    """Tell whether a value has the declared shape once its axes are in this order."""
    if order is None:
        return spec.accepts(real.shape)
    return len(order) == real.ndim and spec.accepts(real.transpose(order).shape)


def _change(encoding: Encoding, dtype: int, was: int, order_was: Permutation | None = None) -> str:
    """Say how an encoding differs from the dtype and the order that the tensor had."""
    ways = [f"as {dtype_name(dtype)}, not {dtype_name(was)}"] if dtype != was else []
    if encoding.order != order_was:
        order = f"the order {list(encoding.order)}" if encoding.order else "the source's order"
        ways.append(f"with its axes in {order}")
    return " and ".join(ways) or "on another scale"


def _has_scale_at_run_time(part: Part, name: str, dtype: int) -> bool:
    operands = quant_operands(part.graph, name) if may_be_quantized(dtype) else None
    return operands is not None and not part.graph.is_constant(operands.scale)


def _with_filler_of(got: Value, ref: Value) -> Value:
    """Keep a mask as the part clipped it, since the next part may not be able to take the source's."""
    if got is ref or not is_float(dtype_of(got)) or not is_float(dtype_of(ref)):
        return ref
    cast = cast_if_compatible(got, dtype_of(ref))
    restored = with_filler_restored(cast, ref)
    return ref if restored is cast else np.where(restored != cast, cast, ref)


class PartBoundary(NamedTuple):
    """The values that go into a part and come out of it."""

    part: Part
    inputs: Values
    outputs: Values


def error_free_boundaries(
    parts: Sequence[Part], ref: Values, encodings: BoundaryEncodings
) -> Iterator[PartBoundary]:
    """Yield the source's values at each part's boundary, encoded as that part stores them.

    Tensors that the source lacks are left out.
    """
    values = dict(ref)
    for part in parts:
        inputs = encodings.converted_inputs(part, values)
        outputs = encodings.error_free_outputs(part, ref, {})
        values |= outputs
        yield PartBoundary(part, inputs, outputs)
