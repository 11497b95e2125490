import pytest

from partitioner import partition
from tests.support.models import DYNAMIC, THREE_LAYERS, build, save


@pytest.fixture
def three_parts():
    """model.onnx in ./parts: [a b] [c d] [e y], with w1, w2 and w3. `a` skips to the second part."""
    partition(save(build(THREE_LAYERS, DYNAMIC)), cuts="b,d")
