"""A cache that holds only a window is made repeatable, and loses no row that the op has filled."""

import numpy as np
import onnxruntime
import pytest

from onnx_seam.backends.sliding_window_cache import fill_unused_rows
from tests.support.decoders import fused_decoder
from tests.support.models import normal


def keys_over_nan(session, feeds):
    """Rows that nothing writes stay NaN."""
    binding, keys = session.io_binding(), np.full_like(feeds["past_key_values.0.key"], np.nan)
    for name, value in feeds.items():
        binding.bind_cpu_input(name, value)
    binding.bind_output("present.0.key", "cpu", 0, keys.dtype, keys.shape, keys.ctypes.data)
    session.run_with_iobinding(binding)
    return keys


@pytest.mark.parametrize("capacity", [5, 8])
@pytest.mark.parametrize("new", [1, 3, 10])
def test_only_the_rows_that_the_op_leaves_unwritten_are_replaced(capacity, new):
    model = fused_decoder(window=5, evicts=True)
    plain = onnxruntime.InferenceSession(model.SerializeToString())
    fill_unused_rows(model)
    repeatable = onnxruntime.InferenceSession(model.SerializeToString())
    caches = {f"past_key_values.0.{kind}": normal(1, 2, capacity, 8) for kind in ("key", "value")}
    for past in range(18):
        feeds = {"input_ids": np.arange(new)[None], "attention_mask": np.ones((1, past + new), np.int64)}
        raw, got = (keys_over_nan(session, feeds | caches) for session in (plain, repeatable))
        filled = np.isfinite(raw[0, 0, :, 0]).sum()
        np.testing.assert_array_equal(got, raw[:, :, np.minimum(np.arange(capacity), filled - 1)])
