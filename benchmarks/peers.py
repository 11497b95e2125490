"""Other ways to do the same job: python peers.py TOOL MODEL PARTS OUTPUT

Each splitter gets the complete boundaries from our manifest, and neither checks nor hashes its parts.
As TOOL_typed, it gets their types too, and so skips shape inference.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def names(tensors):
    return [tensor["name"] for tensor in tensors]


def load_typed(source, parts):
    """Infer the boundaries' types as `onnx.utils.extract_model` does, then fill the gaps."""
    import onnx

    model = onnx.load(source)
    if INFERS:
        model = onnx.shape_inference.infer_shapes(model)
    known = {value.name for value in (*model.graph.value_info, *model.graph.output)}
    for tensor in (tensor for part in parts for tensor in part["outputs"] if tensor["name"] not in known):
        dtype = getattr(onnx.TensorProto, {"float32": "float"}.get(tensor["dtype"], tensor["dtype"]).upper())
        model.graph.value_info.append(
            onnx.helper.make_tensor_value_info(tensor["name"], dtype, tensor["shape"])
        )
    return model


def extractor(source, parts, output):
    import onnx.utils

    tool = onnx.utils.Extractor(load_typed(source, parts))
    for part in parts:
        onnx.save(tool.extract_model(names(part["inputs"]), names(part["outputs"])), output / part["file"])


def extractor_loaded(source, parts, output):
    """Then load each part, as `partition` does to check it."""
    extractor(source, parts, output)
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    for part in parts:
        ort.InferenceSession(output / part["file"], options)


def graphsurgeon(source, parts, output):
    import onnx
    import onnx_graphsurgeon as gs

    whole = gs.import_onnx(load_typed(source, parts))
    for part in parts:
        graph = whole.copy()
        tensors = graph.tensors()
        graph.inputs, graph.outputs = (
            [tensors[name] for name in names(part[side])] for side in ("inputs", "outputs")
        )
        for tensor in graph.inputs:
            tensor.inputs.clear()
        onnx.save(gs.export_onnx(graph.cleanup()), output / part["file"])


def onnxsim(source, parts, output):
    import onnx
    from onnxsim import split_model

    rest = load_typed(source, parts)
    types = {value.name: value.type for value in rest.graph.value_info}
    for part in parts[:-1]:
        first, rest = split_model(rest, names(part["outputs"]), types)
        onnx.save(first, output / part["file"])
    onnx.save(rest, output / parts[-1]["file"])


def polygraphy(source, parts, output):
    def shape(tensor):
        return ",".join(str(size) if isinstance(size, int) else "-1" for size in tensor["shape"])

    for part in parts:
        command = [
            Path(sys.executable).with_name("polygraphy"),
            "surgeon",
            "extract",
            source,
            "-o",
            output / part["file"],
        ]
        command += ["--inputs", *(f"{t['name']}:[{shape(t)}]:{t['dtype']}" for t in part["inputs"])]
        command += ["--outputs", *(f"{t['name']}:{t['dtype']}" for t in part["outputs"])]
        subprocess.run(command, check=True)


def floor(source, parts, output):
    import onnx  # noqa: F401

    subprocess.run(["cp", *source.parent.glob(f"{source.name}*"), output], check=True)


def plain_run(source, parts, output):
    import numpy as np
    import onnxruntime as ort

    ort.InferenceSession(source).run(None, dict(np.load(FOLDER.parent / "sample.npz")))


def plain_check(source, parts, output):
    """The one-off script: default sessions, and the MSE of the final outputs."""
    import numpy as np
    import onnxruntime as ort

    values = dict(np.load(FOLDER.parent / "sample.npz"))
    whole = ort.InferenceSession(source)
    expected = dict(zip((value.name for value in whole.get_outputs()), whole.run(None, values), strict=True))
    for part in parts:
        session = ort.InferenceSession(FOLDER / part["file"])
        results = session.run(None, {name: values[name] for name in names(part["inputs"])})
        values.update(zip(names(part["outputs"]), results, strict=True))
    for name, reference in expected.items():
        print(name, np.mean((values[name] - reference) ** 2))


def plain_check_on_qnn(source, parts, output):
    """The same for one part on Qualcomm's simulator, on each of the samples in a folder."""
    import numpy as np
    import onnxruntime as ort

    sys.path.insert(0, str(Path(__file__).parents[1]))
    from tests.support.hexagon import npu_session

    whole, part = ort.InferenceSession(source), npu_session(FOLDER / parts[0]["file"])
    for sample in map(dict, map(np.load, sorted((FOLDER.parent / "samples").iterdir()))):
        print(np.mean((part.run(None, sample)[0] - whole.run(None, sample)[0]) ** 2))


if __name__ == "__main__":
    TOOL, SOURCE, FOLDER, OUTPUT = sys.argv[1], *map(Path, sys.argv[2:])
    INFERS = not TOOL.endswith("_typed")
    globals()[TOOL.removesuffix("_typed")](
        SOURCE, json.loads((FOLDER / "manifest.json").read_text())["parts"], OUTPUT
    )
