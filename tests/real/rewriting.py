"""What `--rewrite` must reach on the real models, for the tests and for benchmarks/rewriting.py."""

import itertools
from pathlib import Path

import numpy as np

from tests.support.judge import run_chain, run_plain
from tests.support.models import noise

PROFILE = Path(__file__).parents[2] / "configs" / "devices" / "static_npu.toml"
TARGETS = {  # the sizes to fix, and the most parts
    "resnet50": ({"dim": ["batch=1"]}, 1),
    "ocr_det": ({"shape": ["x=1,3,96,96"]}, 1),
    "minilm": ({"dim": ["batch_size=1", "sequence_length=16"]}, 2),
    "vit": ({}, 3),
    "gpt2": ({}, None),
}
DYNAMIC_TARGETS = {"minilm": 2, "distilgpt2_cache": 2}  # the most parts, with no size fixed
CAPS = {"gpt2": 100_000_000, "smol_q4": 10_000_000}


def dynamic_profile(folder):
    """Write the same profile without its need for static shapes."""
    path = Path(folder, "dynamic_npu.toml")
    path.write_text(PROFILE.read_text().replace("static_shapes = true", ""))
    return path


def sample_for(name):
    ids = np.random.default_rng(0).integers(0, 30522 if name == "minilm" else 49152, (1, 16))
    text = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids % 2}
    if name == "ocr_det":  # it sees no text in noise, but does in dark strokes on white
        strokes = np.ones((1, 3, 96, 96), np.float32)
        strokes[..., 40:56, 8:88] = np.sign(noise("ink", (8, 40))).repeat(2, 0).repeat(2, 1)
        return {"x": strokes}
    if name == "distilgpt2_cache":
        slots = (f"past_key_values.{n}.{kind}" for n in range(6) for kind in ("key", "value"))
        later = {"attention_mask": np.ones((1, 20), np.int64), "position_ids": np.arange(4, 20)[None]}
        return text | later | {slot: noise(slot, (1, 12, 4, 64)) for slot in slots}
    slots = itertools.product(range(30), ("key", "value"))
    caches = {f"past_key_values.{n}.{kind}": np.zeros((1, 3, 0, 64), np.float32) for n, kind in slots}
    return text | caches | {"pixel_values": noise("image", (1, 3, 224, 224))}


def largest_error(source, folder, feeds):
    """Run the chain in plain onnxruntime. Each output's error is a share of its largest value."""
    values, expected = run_chain(feeds, folder), run_plain(source, feeds)
    return max(float(np.abs(values[name] - ref).max() / np.abs(ref).max()) for name, ref in expected.items())


def bytes_in(files):
    return sum(file.stat().st_size for file in files)
