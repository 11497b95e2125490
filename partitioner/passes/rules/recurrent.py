"""Unroll a short LSTM, GRU or RNN of fixed length into products and activations."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from onnx_seam.graph.tensors import Array
from partitioner.passes.builder import (
    FLOATS,
    GraphBuilder,
    Node,
    Replacements,
    Rule,
    Value,
    attribute,
    known_size,
    operand,
    require,
)

_MAX_STEPS = 64  # each takes up to 25 nodes
_DEFAULT_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_PARAMETERS: dict[str, dict[str, float]] = {  # of each activation that is an op too, with their defaults
    **{name: {} for name in ("Sigmoid", "Tanh", "Relu", "Softsign", "Softplus")},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
    "Elu": {"alpha": 1.0},
}
_Activation = Callable[[Value], Value]


def _directions(node: Node) -> list[bool]:
    """Say for each direction whether it runs backwards."""
    direction = attribute(node, "direction", b"forward")
    return [False, True] if direction == b"bidirectional" else [direction == b"reverse"]


def default_activations(node: Node) -> list[str]:
    return _DEFAULT_ACTIVATIONS[node.op_type] * len(_directions(node))


def _activations(builder: GraphBuilder, node: Node) -> Iterator[_Activation]:
    """Yield a function that adds each of the node's activations. They use up its parameters in turn."""
    names = [name.decode() for name in attribute(node, "activations", ())] or default_activations(node)
    given = {key: iter(attribute(node, f"activation_{key}", ())) for key in ("alpha", "beta")}
    by_lower_case = {name.lower(): name for name in _PARAMETERS}
    require(len(names) >= len(default_activations(node)))
    for name in names:
        require(name.lower() in by_lower_case)
        op_type = by_lower_case[name.lower()]
        require(node.op_type != "RNN" or not _PARAMETERS[op_type])  # there, runtimes read them differently
        settings = {key: next(given[key], default) for key, default in _PARAMETERS[op_type].items()}
        yield partial(builder.add, op_type, **settings)


class _State(NamedTuple):
    """The hidden state and an LSTM's cell, each [1, batch, hidden]. None stands for zeros."""

    hidden: Value | None
    cell: Value | None


class _Cell:
    """Adds the nodes of one direction, step by step. All the steps share its weights."""

    def __init__(
        self, builder: GraphBuilder, node: Node, direction: int, activations: Sequence[_Activation]
    ) -> None:
        self._builder, self._node, self._direction, self._activations = builder, node, direction, activations
        self._dtype = builder.spec(node.inputs[0]).dtype
        self._weight, self._recurrence = (builder.array(value)[direction] for value in node.inputs[1:3])
        self._size = size = self._recurrence.shape[1]
        require(len(self._weight) == _GATES[node.op_type] * size)
        biases = np.zeros(2 * len(self._weight)) if operand(node, 3) is None else self._operand_values(3)
        bias, recurrent_bias = np.split(biases, 2)
        # This kind of GRU resets the last gate's recurrent bias along with the product.
        self._resets_product = bool(attribute(node, "linear_before_reset"))
        late = np.arange(len(bias)) >= (2 * size if self._resets_product else len(bias))
        self._bias, self._late_bias = bias + np.where(late, 0, recurrent_bias), recurrent_bias[late]
        self._matrix, self._peephole = cache(self._new_matrix), cache(self._new_peephole)

    def _operand_values(self, position: int) -> Array:
        return np.asarray(self._builder.array(self._node.inputs[position])[self._direction], np.float64)

    def _new_matrix(self, first: int, last: int) -> Value:
        rows = self._recurrence[first * self._size : last * self._size]
        return self._builder.weight(lambda: rows.T, self._dtype)

    def _new_peephole(self, gate: int) -> Value:
        return self._builder.constant(self._operand_values(7).reshape(3, -1)[gate], self._dtype)

    def project(self, x: Value) -> Value:
        """Add the inputs' share of every gate, for all the steps at once."""
        builder = self._builder
        product = builder.add("MatMul", x, builder.weight(lambda: self._weight.T, self._dtype))
        return builder.total(product, builder.constant(self._bias, self._dtype) if self._bias.any() else None)

    def step(self, projected: Value, state: _State) -> _State:
        if self._node.op_type == "LSTM":
            return self._lstm(projected, state)
        if self._node.op_type == "GRU":
            return _State(self._gru(projected, state.hidden), None)
        return _State(self._activate(0, projected, self._recur(state.hidden, 0, 1)), None)

    def _recur(self, hidden: Value | None, first: int, last: int) -> Value | None:
        """Multiply the hidden state by the recurrent weights of a range of gates."""
        return None if hidden is None else self._builder.add("MatMul", hidden, self._matrix(first, last))

    def _gates(self, value: Value, first: int, count: int = 1) -> Value:
        return self._builder.slice(value, 2, first * self._size, (first + count) * self._size)

    def _times(self, gate: Value, value: Value | None) -> Value | None:
        return None if value is None else self._builder.add("Mul", gate, value)

    def _activate(self, which: int, *terms: Value | None) -> Value:
        total, limit = self._builder.total(*terms), attribute(self._node, "clip")
        if limit is not None:
            total = self._builder.clip(total, -limit, limit, self._dtype)
        return self._activations[which](total)

    def _lstm(self, projected: Value, state: _State) -> _State:
        builder = self._builder
        gates = builder.total(projected, self._recur(state.hidden, 0, 4))

        def gate(index: int, cell: Value | None) -> Value:
            has_peepholes = operand(self._node, 7) is not None
            return self._activate(
                0,
                self._gates(gates, index),
                self._times(self._peephole(index), cell) if has_peepholes else None,
            )

        input_gate = gate(0, state.cell)
        cell = builder.add("Mul", input_gate, self._activate(1, self._gates(gates, 3)))
        if state.cell is not None:
            is_coupled = attribute(self._node, "input_forget")
            forget_gate = self._complement(input_gate) if is_coupled else gate(2, state.cell)
            cell = builder.total(self._times(forget_gate, state.cell), cell)
        return _State(builder.add("Mul", gate(1, cell), self._activations[2](cell)), cell)

    def _gru(self, projected: Value, hidden: Value | None) -> Value:
        builder = self._builder
        gates = self._activate(0, self._gates(projected, 0, 2), self._recur(hidden, 0, 2))
        recurrent = None
        if self._resets_product:
            bias = builder.constant(self._late_bias, self._dtype)
            recurrent = self._times(self._gates(gates, 1), builder.total(self._recur(hidden, 2, 3), bias))
        elif hidden is not None:
            recurrent = self._recur(self._times(self._gates(gates, 1), hidden), 2, 3)
        update_gate, new = self._gates(gates, 0), self._activate(1, self._gates(projected, 2), recurrent)
        return builder.total(
            self._times(self._complement(update_gate), new), self._times(update_gate, hidden)
        )

    def _complement(self, gate: Value) -> Value:
        return self._builder.add("Sub", self._builder.constant(1, self._dtype), gate)


def unroll_recurrence(builder: GraphBuilder, node: Node) -> Replacements:
    """Replace the op by its steps, if every sequence has the same fixed length."""
    x, directions = node.inputs[0], _directions(node)
    require(builder.spec(x).dtype in FLOATS and len(builder.shape(x)) == 3 and not attribute(node, "layout"))
    steps, batch = known_size(builder.shape(x)[0]), builder.shape(x)[1]
    require(steps <= _MAX_STEPS)
    require(operand(node, 4) is None or np.all(builder.array(node.inputs[4]) == steps))
    activations, each = list(_activations(builder, node)), len(_DEFAULT_ACTIVATIONS[node.op_type])

    def row(value: Value | None, index: int, count: int) -> Value | None:
        return value if value is None or count == 1 else builder.slice(value, 0, index, index + 1)

    histories: list[dict[int, _State]] = []
    for index, is_reversed in enumerate(directions):
        cell = _Cell(builder, node, index, activations[index * each :])
        projected, history = cell.project(x), {}
        state = _State(*(row(operand(node, at), index, len(directions)) for at in (5, 6)))
        for step in range(steps)[:: -1 if is_reversed else 1]:
            state = history[step] = cell.step(row(projected, step, steps), state)
        histories.append(history)

    def emit_output(position: int) -> Value:
        if position:
            return builder.concat([[*history.values()][-1][position - 1] for history in histories], 0)
        size = builder.array(node.inputs[2]).shape[2]
        rows = builder.concat([history[step].hidden for step in range(steps) for history in histories], 0)
        return builder.reshape(
            rows, (steps * len(directions), batch, size), (steps, len(directions), batch, size)
        )

    return {value: emit_output(at) for at, value in enumerate(node.outputs) if builder.is_needed(value)}


RULES = (Rule("unroll_recurrence", tuple(_GATES), unroll_recurrence, is_first_step=True),)
