from pathlib import Path

import pytest

from partitioner import merge, partition
from tests.real.rewriting import (
    CAPS,
    DYNAMIC_TARGETS,
    PROFILE,
    TARGETS,
    bytes_in,
    dynamic_profile,
    largest_error,
    sample_for,
)
from tests.support.availability import need_model
from tests.support.real_models import FROM_HUB, FROM_WHEELS
from verifier import verify

pytestmark = pytest.mark.real


def marked(names):
    downloaded = FROM_HUB | FROM_WHEELS
    return [pytest.param(name, marks=() if name in downloaded else pytest.mark.exported) for name in names]


@pytest.mark.parametrize("name", marked(name for name, (_, most) in TARGETS.items() if most))
def test_a_static_npu_gets_few_parts(name):
    source, (sizes, most) = need_model(name), TARGETS[name]
    assert len(partition(source, devices=PROFILE, rewrite=True, **sizes).parts) <= most
    assert largest_error(source, "parts", sample_for(name)) < 1e-4
    assert verify(source, "parts").passed


@pytest.mark.exported
def test_a_decoder_of_any_batch_and_length_leaves_only_its_lookups_and_mask():
    name = "distilgpt2_cache"
    source = need_model(name)
    assert len(partition(source, devices=dynamic_profile("."), rewrite=True).parts) <= DYNAMIC_TARGETS[name]
    assert largest_error(source, "parts", sample_for(name)) < 1e-4


@pytest.mark.parametrize("name", marked(CAPS))
def test_a_tied_table_is_sharded_under_a_cap_and_merges_again(name):
    source = need_model(name)
    plan = partition(source, max_size=CAPS[name], rewrite=True, weights="shared")
    assert max(part.bytes for part in plan.parts) <= CAPS[name]
    assert bytes_in(Path("parts").iterdir()) <= 1.05 * bytes_in(source.parent.glob("model.onnx*"))
    assert largest_error(source, "parts", sample_for(name)) == 0
    merge("parts", "whole.onnx")
    result = verify(source, "whole.onnx")
    assert (result.verdict, result.warnings) == ("exact", [])
