"""Our reader against protobuf's parser. For a long run: pytest --hypothesis-profile long <this file>"""

import struct
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import numpy_helper

from onnx_seam.graph.protos import all_tensors
from onnx_seam.graph.storage.model import is_on_disk
from onnx_seam.graph.storage.reader import load_model
from onnx_seam.graph.storage.writer import lay_out
from partitioner import SeamError, partition
from tests.support.models import build, noise, save
from verifier import verify

DATA = noise("data", 300)


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, payload):
    return (
        varint(number << 3) + varint(payload)
        if isinstance(payload, int)
        else varint(number << 3 | 2) + varint(len(payload)) + payload
    )


UNKNOWN = [
    field(900, 5),
    field(901, b"x" * 1500),
    varint(902 << 3 | 5) + bytes(4),
    varint(903 << 3 | 1) + bytes(8),
]
ENCODINGS = [
    [field(9, DATA.tobytes())],
    [field(4, DATA.tobytes())],
    [field(4, DATA[:20].tobytes()), field(4, DATA[20:].tobytes())],
    [b"".join(varint(4 << 3 | 5) + struct.pack("<f", value) for value in DATA)],
    [field(9, bytes(1200)), field(9, DATA.tobytes())],
    [field(9, DATA.tobytes()), field(14, 0)],
]


@st.composite
def message(draw, *fields):
    """The fields in any order, among unknown ones."""
    return b"".join(draw(st.permutations([*fields, *draw(st.lists(st.sampled_from(UNKNOWN), max_size=2))])))


@st.composite
def tensors(draw, name):
    dims = draw(st.sampled_from([field(1, 300), field(1, varint(300))]))
    return draw(message(dims, field(2, 1), field(8, name), *draw(st.sampled_from(ENCODINGS))))


@st.composite
def graph_fields(draw, depth=0):
    tensor = draw(tensors(b"k"))
    halves = [field(5, tensor)] + [field(5, field(12, b"merged"))] * draw(st.booleans())
    attributes = [draw(message(field(1, b"value"), field(20, 4), *halves))]
    if depth < 2 and draw(st.booleans()):
        attributes.append(draw(message(field(1, b"body"), field(6, b"".join(draw(graph_fields(depth + 1)))))))
    node = draw(message(field(2, b"y"), field(4, b"Constant"), *(field(5, item) for item in attributes)))
    weights = [field(5, draw(tensors(name))) for name in (b"a", b"b")]
    return draw(st.permutations([field(1, node), field(12, field(1, b"y")), *weights]))


@st.composite
def models(draw):
    fields, at = draw(graph_fields()), draw(st.integers(0, 4))
    graphs = [field(7, b"".join(half)) for half in (fields[:at], fields[at:])]  # protobuf merges the two
    return draw(message(field(1, 9), field(8, field(2, 18)), *graphs))


def canonical(proto):
    """Raw bytes and packed floats are the same values."""
    for tensor, _ in all_tensors(proto):
        if tensor.float_data and not tensor.HasField("raw_data") and tensor.data_type in (1, 14):
            encoded = onnx.TensorProto(float_data=tensor.float_data).SerializeToString()
            tensor.raw_data = encoded[-4 * len(tensor.float_data) :]
            tensor.ClearField("float_data")
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
    return proto.SerializeToString(deterministic=True)


def through_our_reader_and_writer(data):
    Path("in.onnx").write_bytes(data)
    lay_out(load_model("in.onnx"), "out.onnx", external=False).write(Path())
    return onnx.ModelProto.FromString(Path("out.onnx").read_bytes())


@pytest.mark.slow
@given(models())
def test_every_valid_encoding_reads_as_protobuf_reads_it(data):
    assert canonical(through_our_reader_and_writer(data)) == canonical(onnx.ModelProto.FromString(data))


@pytest.mark.slow
@settings(max_examples=max(400, settings().max_examples))
@given(models(), st.randoms(use_true_random=True) if settings().max_examples > 1000 else st.randoms())
def test_a_damaged_file_is_read_alike_or_refused(data, random):
    damaged = bytearray(data)
    # Damage to the bulk of the data would test nothing, so it goes near the start of a field.
    starts = [
        0,
        *(at for at in range(len(data)) if data[at : at + 2] in (b"\xb0\x09", b"\x10\x01", b"\x22\x08")),
    ]
    for _ in range(random.randint(1, 3)):
        at = max(0, random.choice(starts) + random.randint(-8, 8))
        damaged[at : at + random.choice([0, 1, 1, 1, 3])] = random.randbytes(random.choice([0, 1, 1, 1, 2]))
    try:
        candidate = through_our_reader_and_writer(bytes(damaged))
    except SeamError:
        return
    try:
        reference = onnx.ModelProto.FromString(bytes(damaged))
    except DecodeError:
        pytest.fail("we read what protobuf refuses")
    assert canonical(candidate) == canonical(reference)


def test_deep_nesting_is_refused_without_recursing_for_ever():
    graph = field(10, bytes(2000))
    for _ in range(2000):
        graph = field(1, field(5, field(6, graph)))
    Path("deep.onnx").write_bytes(field(7, graph))
    with pytest.raises(SeamError, match="nest more than 100 deep"):
        load_model("deep.onnx")


def test_a_function_that_calls_itself_is_refused():
    functions = '<domain: "local", opset_import: ["local": 1]> Again (p) => (q) { q = local.Again(p) }'
    with pytest.raises(SeamError, match="nest more than 64 deep"):
        partition(
            build("a = local.Again(x)  y = Neg(a)", domains={"local": 1}, functions=functions), cuts="a"
        )


def test_weights_never_enter_memory():
    model = build("a = MatMul(x, big)  y = MatMul(a, back)", big=np.ones((4, 2**20), "f"))
    model.graph.node.insert(
        0,
        onnx.helper.make_node(
            "Constant", [], ["back"], value=numpy_helper.from_array(np.ones((2**20, 4), "f"))
        ),
    )
    path = save(model)
    partition(path, "warm", cuts="a")
    tracemalloc.start()
    partition(path, cuts="a")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**21 < path.stat().st_size / 10
    skeleton = load_model(path).proto
    assert skeleton.ByteSize() < 1000 and all(is_on_disk(tensor) for tensor, _ in all_tensors(skeleton))


def test_documentation_in_another_encoding_is_harmless_and_a_name_is_refused():
    model = build("mark = MatMul(x, w1)  y = MatMul(mark, w2)", w1=(4, 128), w2=(128, 4))
    model.doc_string = model.graph.doc_string = model.graph.initializer[0].doc_string = "cafe"
    Path("latin.onnx").write_bytes(model.SerializeToString().replace(b"cafe", b"caf\xe9"))
    partition("latin.onnx", parts=2)
    assert verify("latin.onnx", "parts").verdict == "exact"
    Path("latin.onnx").write_bytes(model.SerializeToString().replace(b"mark", b"m\xe4rk"))
    with pytest.raises(SeamError, match="not UTF-8"):
        partition("latin.onnx", parts=2, force=True)
