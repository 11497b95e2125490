"""Inputs that are known to suit the real models, so that these tests do not lean on the generator."""

import numpy as np
import onnx

from tests.support.availability import need_model
from tests.support.models import noise, save

_ids = np.random.default_rng(0).integers
_TEXT = {
    "input_ids": _ids(0, 30522, (2, 9)),
    "attention_mask": np.array([[1] * 9, [1] * 6 + [0] * 3]),
    "token_type_ids": _ids(0, 2, (2, 9)),
}
SAMPLES = {
    "minilm": _TEXT,
    "minilm_int8": _TEXT,
    "kokoro": {
        "input_ids": _ids(0, 178, (1, 6)),
        "style": noise("s", (1, 256)) / 5,
        "speed": np.ones(1, "f"),
    },
    "piper": {
        "input": _ids(0, 256, (1, 9)),
        "input_lengths": np.array([9]),
        "scales": np.array([0.667, 1, 0.8], "f"),
    },
    "silero": {"input": noise("i", (1, 576)), "state": noise("s", (2, 1, 128)), "sr": np.array(16000)},
    "ocr_det": {"x": noise("x", (1, 3, 96, 96))},
}


def repeatable(name):
    """Return the model's path; for Piper, that of a copy with seeded noise, as plain onnxruntime needs."""
    if name != "piper":
        return need_model(name)
    model = onnx.load(need_model(name))
    for number, node in enumerate(node for node in model.graph.node if node.op_type.startswith("Random")):
        node.attribute.append(onnx.helper.make_attribute("seed", float(number)))
    return save(model, "piper.onnx")
