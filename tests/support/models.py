"""Build small models from text, and edit saved ones."""

import contextlib
import shutil
import zlib
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

IO = "(float[2,4] x) => (float[2,4] y)"
DYNAMIC = "(float[batch,4] x) => (float[batch,4] y)"
TWO_LAYERS = "a = MatMul(x, w1)  cut = Tanh(a)  y = MatMul(cut, w2)"
THREE_LAYERS = (
    "a = MatMul(x, w1)  b = Tanh(a)  c = MatMul(b, w2)  d = Sub(c, "
    "a)  e = LeakyRelu<alpha=0.1>(d)  y = MatMul(e, w3)"
)


def build(body, io=IO, *, opset=18, ir=9, domains=(), functions="", **weights):
    """A weight is an array, or a shape to fill at random. Any unlisted `w1`, `w2`... is 4x4.

    Each node is named after its first output: `a = MatMul(...)` is `MatMul_a`.
    """
    imports = ", ".join(f'"{name}": {version}' for name, version in {"": opset, **dict(domains)}.items())
    model = parser.parse_model(
        f"<ir_version: {ir}, opset_import: [{imports}]>\nmain {io} {{ {body} }}\n{functions}"
    )
    for node in model.graph.node:
        node.name = node.name or f"{node.op_type}_{next(filter(None, node.output))}"
    implied = {f"w{number}": (4, 4) for number in range(1, 10) if f"w{number}" in body}
    for name, value in (implied | weights).items():
        array = noise(name, value) if isinstance(value, tuple) else np.asarray(value)
        is_python_float = array.dtype == np.float64 and not isinstance(value, np.ndarray)
        model.graph.initializer.append(
            numpy_helper.from_array(array.astype(np.float32) if is_python_float else array, name)
        )
    return model


def noise(name, shape, dtype=np.float32):
    return np.random.default_rng(zlib.crc32(name.encode())).uniform(-1, 1, shape).astype(dtype)


def save(model, path="model.onnx"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(model.SerializeToString())
    return Path(path)


def move_out(tensor, location, folder="."):
    """Append a tensor's bytes to a data file, and leave a reference in their place."""
    path = Path(folder, location)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        onnx.external_data_helper.set_external_data(tensor, location, file.tell(), len(tensor.raw_data))
        file.write(tensor.raw_data)
    tensor.ClearField("raw_data")


@contextlib.contextmanager
def editing(path):
    model = onnx.load(path)
    yield model
    save(model, path)


def node_making(model, name):
    return next(node for node in model.graph.node if name in node.output)


def change_weight(path, name, change):
    with editing(path) as model:
        tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name)
        array = numpy_helper.to_array(tensor)
        tensor.CopyFrom(numpy_helper.from_array(np.asarray(change(array.copy()), array.dtype), name))


def snapshot(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }


def pair(body, right, wrong, io=IO, **options):
    """Two models, with `right` and then `wrong` in place of the @ in the body or the interface."""
    return [build(body.replace("@", text), io.replace("@", text), **options) for text in (right, wrong)]


def folder_of(place="parts", **models):
    """Save the models as a folder of parts with no manifest."""
    shutil.rmtree(place, ignore_errors=True)
    for name, model in models.items():
        save(model, f"{place}/{name}.onnx")
    return place


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def int8_rounded(values):
    step = np.abs(values).max() / 127
    return (np.round(values / step) * step).astype(np.float32)


def branch(then, otherwise, made="out"):
    """The attributes of an If with one float output."""
    start = f"() => (float[?,4] {made})"
    return f"<then_branch = t{start} {{ {then} }}, else_branch = e{start} {{ {otherwise} }}> "


WITH_RATE = "(float[2,4] x, int64 sr) => (float[2,4] y)"
BY_RATE = "is_fast = Equal(sr, rate)  y = If(is_fast) " + branch(
    "a = MatMul(x, w1)  b = Tanh(a)  out = MatMul(b, w2)",
    "a = MatMul(x, w3)  b = Sin(a)  out = MatMul(b, w2)",
)


def by_rate():
    """Two networks inside one If, on whether `sr` is 16000."""
    return build(BY_RATE, WITH_RATE, rate=16000)


def quantized_residual():
    def requantized(name):
        return f"{name}q = QuantizeLinear({name}, s, z)  {name}d = DequantizeLinear({name}q, s, z)"

    body = f"""{requantized("x")}  w = DequantizeLinear(wq, s)  a = MatMul(xd, w)  r = Relu(a)
        {requantized("r")}
        b = Softmax(rd)  {requantized("b")}  c = Add(bd, rd)  {requantized("c")}  y = Neg(cd)"""
    return build(body, s=0.02, z=np.uint8(128), wq=(noise("w", (4, 4)) * 50).astype(np.int8))


def attention_on_frames(change, hides=-1e4):
    """Attention over the frames of a raw signal, of which the least that runs has only one."""
    body = f"""c = Unsqueeze(x, one)  f = Conv<strides=[200]>(c, k)  q = Transpose<perm=[0,2,1]>(f)
               p = MatMul(q, f)  {change}  a = Softmax(s)  y = MatMul(a, q)"""
    far = np.where(np.arange(4096) < 40, 0, hides).astype(np.float32)
    constants = {"k": normal(4, 1, 400) / 20, "one": np.array([1]), "zero": np.array([0]), "far": far}
    return build(body, "(float[N,samples] x) => (float[N,T,4] y)", **constants, half=0.5)
