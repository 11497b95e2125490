"""The models in the manual's table, under a size cap, against the unsplit model in Python."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from partitioner import partition
from tests.real.samples import SAMPLES
from tests.support.availability import need_model
from tests.support.judge import run_plain
from tests.web.support import assert_as_source, manual_blocks

pytestmark = pytest.mark.slow


def for_the_web(name, cap):
    source = need_model(name)
    partition(source, max_size=cap, rewrite=True, weights="shared")
    return source


def in_float32_as_on_the_web(path):
    """WebAssembly ignores `accuracy_level`, whose int8 arithmetic picks other tokens on some CPUs."""
    model = onnx.load(path)
    for node in model.graph.node:
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 0
    return model.SerializeToString()


@pytest.mark.real
def test_minilm_gives_the_same_embeddings(tab, url):
    source = for_the_web("minilm", "25MB")
    assert_as_source(tab.run(url, SAMPLES["minilm"]), SAMPLES["minilm"], source)


@pytest.mark.exported
def test_gpt2_gives_the_same_logits(tab, url):
    source = for_the_web("gpt2", "100MB")
    ids = np.array([[464, 3139, 286, 4881, 318, 6342, 13, 383, 3139, 286, 2869, 318, 11790, 13, 383, 3139]])
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    found, expected = tab.run(url, feeds)["logits"], run_plain(source, feeds)["logits"]
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.exported
def test_the_manuals_loop_gives_the_same_tokens_on_a_4_bit_decoder(tab, url):
    session = ort.InferenceSession(in_float32_as_on_the_web(for_the_web("smol_q4", "25MB")))
    prompt, count = [504, 3575, 282, 4649, 314], 12
    names = [output.name for output in session.get_outputs()]
    past = [name.replace("present", "past_key_values") for name in names[1:]]
    caches, new, expected = [np.zeros((1, 3, 0, 64), np.float32)] * len(past), prompt, []
    for step in range(count):
        feeds = {"input_ids": np.array([new]), "attention_mask": np.ones((1, len(prompt) + step), np.int64)}
        logits, *caches = session.run(names, feeds | dict(zip(past, caches, strict=True)))
        new = [int(logits[0, -1].argmax())]
        expected += new
    call = "generate(ort, await Chain.create(ort, url), prompt, count, { heads: 3, headSize: 64 })"
    found = tab.script(f"{manual_blocks('js')[1]} return {call}", url, prompt=prompt, count=count)
    assert found == expected
