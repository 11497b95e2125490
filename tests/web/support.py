import re
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import Error

from partitioner import partition
from tests.support.judge import run_plain
from tests.support.models import build, noise, save

X = {"x": noise("x", (3, 4))}
EVERY_ROW = {"ids": np.arange(-250, 250, 7)}


def tied_table():
    """A table of 32 kB, read at both ends, under a cap of 12 kB."""
    body = "e = Gather(table, ids)  h = MatMul(e, mix)  t = Transpose(table)  y = MatMul(h, t)"
    model = build(body, "(int64[n] ids) => (float[n,250] y)", table=(250, 32), mix=(32, 32))
    return partition(save(model), max_size=12_000, rewrite=True, weights="shared")


def assert_as_source(found, feeds, source="model.onnx"):
    """WebAssembly has other kernels, so floats may differ in their last bits."""
    expected = run_plain(source, feeds)
    assert list(found) == list(expected)
    for name, array in expected.items():
        assert (found[name].dtype, found[name].shape) == (array.dtype, array.shape)
        if array.dtype.kind == "f":
            np.testing.assert_allclose(found[name], array, rtol=1e-4, atol=1e-5)
        else:
            np.testing.assert_array_equal(found[name], array)


def refusal(call, *arguments, **options):
    """Return the message of what a script throws, which must be a cause and a remedy."""
    with pytest.raises(Error) as caught:
        call(*arguments, **options)
    message = caught.value.message.partition("Error: ")[2].partition("\n    at ")[0]
    assert "\n" in message, message
    return message


def manual_blocks(language):
    manual = (Path(__file__).parents[2] / "docs" / "browser.md").read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", manual, re.MULTILINE | re.DOTALL)


def part_sizes():
    return {path.name: path.stat().st_size for path in Path("parts").glob("*_*")}
