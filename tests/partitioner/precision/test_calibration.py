"""Each method's range is that of a full sort."""

import numpy as np
import pytest

from partitioner.precision.calibration import _ends


@pytest.mark.parametrize("size", [1, 511, 512, 30_001, 250_000])
@pytest.mark.parametrize("arrange", [np.asarray, np.sort, lambda values: np.maximum(values, 0)])
def test_a_percentile_clips_its_share_at_each_end(size, arrange):
    values = arrange(np.random.default_rng(size).standard_cauchy(size).astype(np.float32))
    ordered = np.sort(values)
    expected = [(ordered[count], ordered[-1 - count]) for count in (0, size // 100_000, size // 10_000)]
    np.testing.assert_array_equal(_ends(values), expected)


@pytest.mark.parametrize("place", [0, 20_000, 30_000])
def test_one_nan_leaves_a_tensor_without_a_range(place):
    values = np.ones(30_001, np.float32)
    values[place] = np.nan
    assert np.isnan(_ends(values)).any()
