"""Export the real models that no hub serves as ONNX. It needs PyTorch: run it with `make models`."""

import os
import subprocess
import sys
import tempfile

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import torch
import transformers
from onnxruntime.quantization import quantize_static

from tests.support.calibration import Feeds
from tests.support.real_models import CACHE

TOKENS = {0: "batch", 1: "sequence"}


class Wrapper(torch.nn.Module):
    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model.eval(), call

    def forward(self, *inputs):
        return self.call(self.model, *inputs)


def export(path, model, call, inputs, outputs, **options):
    wrapper = Wrapper(model, call).eval()
    torch.onnx.export(
        wrapper, tuple(inputs.values()), path, input_names=list(inputs), output_names=outputs, **options
    )


def tokens(batch, length):
    ids = torch.randint(3, 1000, (batch, length), generator=torch.Generator().manual_seed(0))
    ids[:, -1] = 2  # BART classifies from its end-of-sequence token
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def logits(model, ids, mask):
    return model(input_ids=ids, attention_mask=mask, use_cache=False).logits


def resnet50(path):
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    inputs = {"pixel_values": torch.zeros(1, 3, 224, 224)}
    options = {"dynamo": False, "opset_version": 17, "dynamic_axes": {"pixel_values": {0: "batch"}}}
    export(path, model, lambda net, image: net(image).logits, inputs, ["logits"], **options)


def resnet50_qdq(path):
    images = np.random.default_rng(0).standard_normal((4, 1, 3, 224, 224), np.float32)
    quantize_static(CACHE / "resnet50" / "model.onnx", path, Feeds({"pixel_values": each} for each in images))


def gpt2(path):
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    export(path, model, logits, tokens(1, 16), ["logits"], dynamo=True, external_data=True)


def t5_encoder(path):
    model = transformers.T5EncoderModel.from_pretrained("google-t5/t5-small", attn_implementation="eager")

    def encode(net, ids, mask):
        return net(input_ids=ids, attention_mask=mask).last_hidden_state

    export(path, model, encode, tokens(1, 24), ["hidden"], dynamo=True, external_data=False)


def vit(path):
    model = transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    inputs = {"pixel_values": torch.zeros(1, 3, 224, 224)}
    export(
        path, model, lambda net, image: net(image).logits, inputs, ["logits"], dynamo=False, opset_version=17
    )


def bart(path):
    model = transformers.AutoModelForSequenceClassification.from_pretrained("facebook/bart-large-mnli")
    options = {"dynamo": True, "external_data": True, "dynamic_shapes": ((TOKENS, TOKENS),)}
    export(path, model, logits, tokens(2, 16), ["logits"], **options)


def distilgpt2(path):
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    options = {"dynamo": True, "external_data": True, "dynamic_shapes": ((TOKENS, TOKENS),)}
    export(path, model, logits, tokens(2, 16), ["logits"], **options)


def distilgpt2_cache(path):
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    slots = [f"{layer}.{kind}" for layer in range(6) for kind in ("key", "value")]

    def step(net, ids, mask, positions, *past):
        cache = transformers.DynamicCache()
        for layer in range(6):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        result = net(input_ids=ids, attention_mask=mask, position_ids=positions, past_key_values=cache)
        return result.logits, *(
            t for layer in result.past_key_values.layers for t in (layer.keys, layer.values)
        )

    inputs = tokens(2, 5) | {"attention_mask": torch.ones(2, 8, dtype=torch.long)}
    inputs["position_ids"] = torch.arange(3, 8).repeat(2, 1)
    inputs |= {f"past_key_values.{slot}": torch.zeros(2, 12, 3, 64) for slot in slots}
    shapes = (TOKENS, {0: "batch", 1: "total"}, TOKENS, *({0: "batch", 2: "past"} for _ in slots))
    outputs = ["logits", *(f"present.{slot}" for slot in slots)]
    export(path, model, step, inputs, outputs, dynamo=True, external_data=True, dynamic_shapes=(shapes,))


def smol(path, precision):
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu", "-p", precision]
    with tempfile.TemporaryDirectory() as downloads:
        places = ["-m", "HuggingFaceTB/SmolLM2-135M-Instruct", "-o", path.parent, "-c", downloads]
        subprocess.run([*builder, *places, "--extra_options", "hf_token=false"], check=True)


def smol_q4(path):
    smol(path, "int4")


def smol_fp32(path):
    smol(path, "fp32")


if __name__ == "__main__":
    decoders = (gpt2, distilgpt2, distilgpt2_cache, smol_q4, smol_fp32)
    for build in (resnet50, resnet50_qdq, t5_encoder, vit, bart, *decoders):
        target = CACHE / build.__name__ / "model.onnx"
        if not target.exists() and build.__name__ in (sys.argv[1:] or [build.__name__]):
            target.parent.mkdir(parents=True, exist_ok=True)
            build(target)
