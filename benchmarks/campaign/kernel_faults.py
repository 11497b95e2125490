"""Faults in the kernels that stand in for a layer: in their buffers, tables, strides and number formats."""

from functools import partial

import numpy as np

from benchmarks.campaign.convention_faults import float_type
from benchmarks.campaign.dataflow_faults import indices, insert, with_inserted, working
from benchmarks.campaign.faults import flowing, on_matrix
from benchmarks.campaign.lowering_faults import masked, on_layer_input

STRIP, TABLE_END, SCALE_RATIO, BLOCK, MANTISSA_STEPS = 40, 3, 1.25, 4, 4


def on_operand(op_type, change):
    """Change one of the two computed tensors that an op joins. `change` is as for `on_layer_input`."""

    def plant(graph, rng, samples):
        live = flowing(graph)
        node = rng.choice([n for n in working(graph, (op_type,)) if len(live.intersection(n.input)) == 2])
        name = node.input[1]
        node.input[1] = change(partial(insert, graph, node), name, float_type(graph, name))
        return with_inserted(graph, node)

    return plant


def not_rescaled(add, name, dtype):
    """An integer Add takes its operands to share a scale, which they do not quite."""
    return add("Mul", name, np.array(SCALE_RATIO, dtype))


def first_channel_broadcast(add, name, dtype):
    return add("Expand", add("Gather", name, indices(0), axis=1), add("Shape", name))


def table_too_short(graph, rng, samples):
    """An activation is looked up in a table, whose ends stand for all that lies beyond them."""
    node = rng.choice(working(graph, ("Sigmoid", "Tanh", "Softmax", "LogSoftmax", "LeakyRelu")))
    add, end = partial(insert, graph, node), np.array(TABLE_END, float_type(graph, node.input[0]))
    node.input[0] = add("Max", add("Min", node.input[0], end), np.array(-end))
    return with_inserted(graph, node)


def seams_unfilled(add, name, dtype):
    """A wide input is loaded in strips, and the column where two meet is lost. A narrow one is unharmed."""
    width = add("Gather", add("Shape", name), np.array(-1))
    places = add("Mod", add("Range", np.array(0), width, np.array(1)), np.array(STRIP))
    return masked(add, name, dtype, add("Less", places, np.array(STRIP - 1)))


def in_float8(add, name, dtype):
    """Only two bits of each mantissa are kept, as in E5M2, so the error follows the size of the value."""
    octave = np.array(np.log(2), dtype)
    size = add("Max", add("Abs", name), np.array(2**-11, dtype))
    power = add("Pow", np.array(2, dtype), add("Floor", add("Div", add("Log", size), octave)))
    step = add("Div", power, np.array(MANTISSA_STEPS, dtype))
    return add("Mul", add("Round", add("Div", name, step)), step)


def left_in_blocks(weight):
    """Rows are interleaved in blocks of four for a vector kernel, and a plain kernel reads them."""
    return weight.reshape(-1, BLOCK, weight[0].size).swapaxes(1, 2).reshape(weight.shape)


def sign_bit_flipped(weight):
    """One bit of the file is damaged, in the weight's largest value."""
    weight.flat[np.abs(weight).argmax()] *= -1
    return weight


KERNEL_FAULTS = {
    "an Add's operand not rescaled": on_operand("Add", not_rescaled),
    "a gate broadcast from its first channel": on_operand("Mul", first_channel_broadcast),
    "an activation's table too short": table_too_short,
    "seams between strips left empty": on_layer_input(seams_unfilled),
    "a layer's input rounded to float8": on_layer_input(in_float8),
    "a weight left in a blocked layout": on_matrix(left_in_blocks, lambda w: len(w) % BLOCK == 0),
    "one value's sign bit flipped": on_matrix(sign_bit_flipped),
}
