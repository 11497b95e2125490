"""The forms in which parts are shipped.

Each takes a part's file, what it is fed on realistic inputs, and the nodes that must stay in float32.
"""

import logging

import numpy as np
import onnx
import onnxslim
from onnxruntime import quantization
from onnxruntime.transformers import float16 as to_float16

from tests.support.calibration import Feeds
from tests.support.judge import run_session, session
from tests.support.real_models import real_model

FLOAT, FLOAT16 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16
PRODUCTS = ("Conv", "MatMul", "Gemm")
STEMS = {  # how many of a model's first convolutions lose too much at a lower precision
    "int8": {
        "resnet50": 4,
        "ocr_det": 24,
        "ocr_rec": 8,
        "yolo": 7,
        "gtcrn": 2,
        "silero_sequence": 4,
        "basic_pitch": 26,
        "wake_embedding": 7,
        "orientation": 23,
        "captcha": 5,
    },
    "w8a16": {"gtcrn": 2, "silero_sequence": 1, "moonshine": 2, "basic_pitch": 26, "wake_embedding": 3},
    "float16": {"basic_pitch": 26},
}
STEM_ENDS = {  # where a stem is not counted in convolutions, the first node after it
    ("moonshine", "int8"): "/layers.1/self_attn/q_proj/MatMul",
    # Its variance is a difference of squares, which leaves some samples 24 dB if every node rounds.
    ("magika", "float16"): "jax2tf_get_logits_/pjit_get_logits_/MagikaV2/Conv_0/Conv2D",
    ("magika", "w8a16"): "jax2tf_get_logits_/pjit_get_logits_/MagikaV2/Conv_0/Conv2D",
    # Its norm is spelt out, with an epsilon of 1e-7.
    **{("dtln_waveform", form): "model_2/lstm_6/transpose" for form in ("float16", "int8", "w8a16")},
    **{("pyannote", form): "/sincnet/conv1d.1/Conv" for form in ("int8", "w8a16")},
}
# With its If blocked the part does not load, and with the branches mended a default session crashes.
UNCONVERTIBLE = {("pyannote", "float16")}
CONVS_ONLY = {"swift_f0"}  # the spectrogram before its Convs, and the decoding after them, stay in float32
SENSITIVE = {  # convolutions, by number, whose 8-bit weights alone bring the output down to about 30 dB
    "ocr_det": [6, 10, 16, 18, 20],
    "ocr_rec": [14, 18, 20, 24, 28, 30, 32],
    "dtln_waveform": [1],
    "watermark": [0, 2],  # the two that read the pixels, in which the mark is faint
}
logging.getLogger().setLevel(logging.ERROR)


def plain(path, feeds, kept):
    pass


def optimized(path, feeds, kept):
    onnx.save(onnxslim.slim(onnx.load(path)), path)


def real_values(model, feeds):
    """Yield, for each sample, the weights, the inputs and every float that the model computes."""
    watched = onnx.shape_inference.infer_shapes(model)
    floats = [value for value in watched.graph.value_info if value.type.tensor_type.elem_type == FLOAT]
    watched.graph.output.extend(floats)
    weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    loaded = session(watched)
    return (weights | feed | run_session(loaded, feed) for feed in feeds)


def float16(path, feeds, kept):
    """As a careful user would, keep in float32 each node whose real values or weights do not fit."""
    model = with_initializers(onnx.load(path))
    values = next(real_values(model, feeds))
    large = {
        name for name, value in values.items() if np.any((value > 1e4) | ((value < -1e4) & (value > -1e30)))
    }
    blocked = [*touching(model, large), *kept]
    model = to_float16.convert_float_to_float16(model, keep_io_types=True, node_block_list=blocked)
    # Between two such nodes the converter casts down and up again, which would overflow on real hardware.
    casts = {node.output[0]: node for node in model.graph.node if node.op_type == "Cast"}
    for node in casts.values():
        before = casts.get(node.input[0])
        if before is not None and (before.attribute[0].i, node.attribute[0].i) == (FLOAT16, FLOAT):
            node.input[0] = before.input[0]
    onnx.save(model, path)


def named(model):
    """The tools choose nodes by name. Where none has one, each is named after its first output."""
    if not any(node.name for node in model.graph.node):
        for node in model.graph.node:
            node.name = node.output[0]
    return model


def with_initializers(model):
    """The quantiser sees only initializers as weights, and needs opset 13 for a scale for each channel."""
    if model.opset_import[0].version < 13:
        model = onnx.version_converter.convert_version(model, 13)
    constants = [n for n in model.graph.node if n.op_type == "Constant" and n.attribute[0].name == "value"]
    for node in constants:
        model.graph.initializer.append(node.attribute[0].t)
        model.graph.initializer[-1].name = node.output[0]
        model.graph.node.remove(node)
    model.ir_version = max(model.ir_version, 7)
    return named(model)


def touching(model, names):
    return [node.name for node in model.graph.node if names.intersection([*node.input, *node.output])]


def beyond(limit, model, feeds):
    """Return the nodes that read or write a value larger than `limit`: a mask's filler, or an outlier."""
    values = next(real_values(model, feeds))
    return touching(model, {name for name, value in values.items() if np.any(np.abs(value) > limit)})


def delicate(name, form):
    """Return the nodes that stay in float32: the stem and, if quantised, sensitive and grouped Convs."""
    nodes = list(named(onnx.load(real_model(name))).graph.node)
    convs = [node for node in nodes if node.op_type == "Conv"]
    count = STEMS.get(form, {}).get(name)
    stem = nodes[: nodes.index(convs[count])] if count else []
    if (name, form) in STEM_ENDS:
        stem = nodes[: [node.name for node in nodes].index(STEM_ENDS[name, form])]
    if name in CONVS_ONLY:
        stem = [*stem, *nodes[: nodes.index(convs[0])], *nodes[nodes.index(convs[-1]) + 1 :]]
    if form == "float16":
        return {node.name for node in stem}
    sensitive = [convs[number] for number in SENSITIVE.get(name, ())]
    grouped = [node for node in nodes if any(a.name == "group" and a.i > 1 for a in node.attribute)]
    return {node.name for node in (*stem, *sensitive, *grouped) if node.name}


def int8(path, feeds, kept):
    """Convolutions are calibrated, in QDQ form. Other models' products are quantised dynamically.

    Weights keep to 7 bits, so that no sum saturates on a CPU without VNNI.
    """
    model = with_initializers(onnx.load(path))
    onnx.save(model, path)
    options = {"per_channel": True, "reduce_range": True}
    if any(node.op_type == "Conv" for node in model.graph.node):
        products = [n for n in model.graph.node if n.op_type in PRODUCTS and n.name not in kept]
        results = {node.output[0] for node in products}
        fused = [node for node in model.graph.node if node.op_type == "Relu" and node.input[0] in results]
        chosen = [node.name for node in (*products, *fused)]
        if chosen:  # none would mean all
            quantization.quantize_static(path, path, Feeds(feeds), nodes_to_quantize=chosen, **options)
    else:
        options["nodes_to_exclude"] = beyond(100, model, feeds)
        quantization.quantize_dynamic(path, path, op_types_to_quantize=["MatMul"], **options)


def w8a16(path, feeds, kept):
    """Every op that the quantiser knows, in QDQ form, with 8-bit weights and 16-bit activations."""
    model = with_initializers(onnx.load(path))
    onnx.save(model, path)
    # A default session would itself quantise the weights of a float Conv between a DQ and a Q.
    results = {name for node in model.graph.node if node.name in kept for name in node.output}
    quantization.quantize_static(
        path,
        path,
        Feeds(feeds),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt16,
        nodes_to_exclude=[*beyond(1e4, model, feeds), *touching(model, results)],
        extra_options={"UseQDQContribOps": True},
    )


FORMS = {form.__name__: form for form in (plain, optimized, float16, int8, w8a16)}
