"""`Chain` and `verify` compute what a plain session does."""

import numpy as np
import onnxruntime as ort
import pytest

from partitioner import partition
from tests.support.decoders import four_bit, watch_feeds
from tests.support.judge import run_plain
from tests.support.models import build, normal, save
from verifier import Chain, verify

X = {"x": normal(1, 512)}
THEN_FLOATS = "y = MatMul(h, dense)"


@pytest.mark.parametrize("low_memory", [False, True])
def test_a_chain_gives_a_plain_sessions_bits(low_memory):
    partition(save(four_bit(4, THEN_FLOATS)), cuts="h")
    (got,) = Chain("parts", low_memory=low_memory).run(None, X)
    np.testing.assert_array_equal(got, run_plain("model.onnx", X)["y"])


def test_a_changed_accuracy_level_shows_as_in_plain_sessions():
    error = np.abs(run_plain(four_bit(4), X)["y"] - run_plain(four_bit(1), X)["y"]).max()
    result = verify(four_bit(4), four_bit(1), inputs=X)
    assert result.parts[0].chained_error == pytest.approx(error) and result.blame.op == "MatMulNBits"


@pytest.mark.parametrize("level", ["off", "all"])
def test_a_float_part_of_a_four_bit_model_is_still_exact(level):
    partition(save(four_bit(4, THEN_FLOATS)), cuts="h")
    assert verify("model.onnx", "parts", graph_optimization=level).verdict == "exact"


def test_verify_prepacks_only_the_four_bit_parts_of_a_float_model(monkeypatch):
    unpacked, real = {}, ort.InferenceSession

    def recording(data, options, *rest, **keywords):
        try:
            unpacked[b"MatMulNBits" in data] = options.get_session_config_entry("session.disable_prepacking")
        except RuntimeError:
            unpacked[b"MatMulNBits" in data] = "0"
        return real(data, options, *rest, **keywords)

    monkeypatch.setattr(ort, "InferenceSession", recording)
    verify(build("y = MatMul(x, w)", "(float[1,512] x) => (float[1,512] y)", w=(512, 512)), four_bit(4))
    assert unpacked == {False: "1", True: "0"}


def test_a_chain_transposes_a_tied_weight_once_and_keeps_the_bits(monkeypatch):
    body = "table = Transpose(tied)  rows = Gather(table, ids)  h = MatMul(rows, tied)  y = MatMul(h, table)"
    model = save(build(body, "(int64[1] ids) => (float[1,512] y)", tied=(512, 600)))
    chain, ids, runs = Chain(model), {"ids": np.array([5])}, watch_feeds(monkeypatch)
    for _ in range(2):
        np.testing.assert_array_equal(chain.run(None, ids)[0], run_plain(model, ids)["y"])
    assert [list(feeds) for feeds in runs] == [[], ["ids"], ["ids"]]
