"""The child process that runs an optimiser, so that a crash or a hang there costs only one part.

It answers each line of JSON on standard input with one line: null, or what went wrong. The first line
chooses the tool, and each later one names a model to read and one to write.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Collection
from pathlib import Path

import onnx
import onnx.inliner

from onnx_seam.backends.base import one_line
from onnx_seam.backends.worker import answering
from onnx_seam.util.messages import did_you_mean

Tool = Callable[[Path, Path], None]


def _onnxscript(iterations: int | None, skip: list[str]) -> Tool:
    import onnx_ir
    from onnxscript.optimizer import optimize_ir
    from onnxscript.rewriter.pattern import Constant

    # Its rules take any constant near 0 or 1 to be just that, and so delete a norm's epsilon of 1e-12.
    # No option turns this off. A property on the class overrules what each pattern has stored.
    for tolerance in ("_rel_tol", "_abs_tol"):
        setattr(Constant, tolerance, property(lambda _: 0.0, lambda *_: None))

    def optimize(source: Path, target: Path) -> None:
        model = onnx_ir.load(source)
        optimize_ir(
            model,
            **({"num_iterations": iterations} if iterations else {}),
            should_fold=lambda node: False if node.op_type in skip else None,
        )
        onnx_ir.save(model, target, external_data=f"{target.name}.data")

    _check_names(skip, sorted({schema.name for schema in onnx.defs.get_all_schemas()}))
    return optimize


def _onnxslim(iterations: int | None, skip: list[str]) -> Tool:
    import onnxslim
    from onnxslim.core import OptimizationSettings
    from onnxslim.core.pattern.registry import get_fusion_patterns

    stages, patterns = OptimizationSettings.keys(), get_fusion_patterns()
    _check_names(skip, [*stages, *patterns])
    if iterations:
        os.environ["ONNXSLIM_MAX_ITER"] = str(iterations)
    return _on_protos(lambda model: onnxslim.slim(model, skip_optimizations=skip, skip_fusion_patterns=skip))


def _onnxsim(iterations: int | None, skip: list[str]) -> Tool:
    import onnxsim
    from onnxsim.onnxsim_cpp2py_export import _list_optimizers, _list_other_optimizers

    _check_names(skip, [*_list_optimizers(), *_list_other_optimizers()])
    if iterations:
        os.environ["ONNXSIM_FIXED_POINT_ITERS"] = str(iterations)
    return _on_protos(
        lambda model: onnxsim.simplify(model, skipped_optimizers=skip, include_subgraph=True)[0]
    )


def _on_protos(simplify: Callable[[onnx.ModelProto], onnx.ModelProto]) -> Tool:
    def optimize(source: Path, target: Path) -> None:
        model = onnx.load(source)
        model = simplify(onnx.inliner.inline_local_functions(model) if model.functions else model)
        onnx.save(model, target, save_as_external_data=True, location=f"{target.name}.data")

    return optimize


def _check_names(skip: list[str], known: Collection[str]) -> None:
    for name in skip:
        if name not in known:
            raise ValueError(f"it has nothing named {name!r} to skip. {did_you_mean(name, known)}")


_TOOLS = {"onnxscript": _onnxscript, "onnxslim": _onnxslim, "onnxsim": _onnxsim}


def main() -> None:
    with answering() as answers:
        tool: Tool | None = None
        for request in map(json.loads, sys.stdin):
            failure = None
            try:
                if tool is None:
                    name, iterations, skip = request
                    tool = _TOOLS[name](iterations, skip)
                else:
                    source, target = map(Path, request)
                    tool(source, target)
            except Exception as error:
                failure = one_line(error)
            answers.write(f"{json.dumps(failure)}\n".encode())
            answers.flush()


if __name__ == "__main__":
    main()
