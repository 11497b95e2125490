"""Adapters for the third-party optimisers: onnxscript, onnxslim and onnxsim.

Only a worker process imports this, so that a crash or a hang in a tool costs only one part.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from pathlib import Path

import onnx
import onnx.inliner

from onnx_seam.util.messages import did_you_mean

Tool = Callable[[Path, Path], None]  # reads the first file, and writes the optimised model to the second


class ToolHost:
    """The object in the worker process: it sets one tool up, and runs it on model files."""

    def __init__(self, name: str, iterations: int | None, skip: list[str]) -> None:
        self._tool = _TOOLS[name](iterations, skip)

    def optimize(self, source: str, target: str) -> None:
        self._tool(Path(source), Path(target))


def _onnxscript(iterations: int | None, skip: list[str]) -> Tool:
    """Set up onnxscript's optimiser as a tool that reads one file and writes another."""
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

    _check_skipped_names(skip, sorted({schema.name for schema in onnx.defs.get_all_schemas()}))
    return optimize


def _onnxslim(iterations: int | None, skip: list[str]) -> Tool:
    import onnxslim
    from onnxslim.core import OptimizationSettings
    from onnxslim.core.pattern.registry import get_fusion_patterns

    stages, patterns = OptimizationSettings.keys(), get_fusion_patterns()
    _check_skipped_names(skip, [*stages, *patterns])
    if iterations:
        os.environ["ONNXSLIM_MAX_ITER"] = str(iterations)
    return _from_proto_function(
        lambda model: onnxslim.slim(model, skip_optimizations=skip, skip_fusion_patterns=skip)
    )


def _onnxsim(iterations: int | None, skip: list[str]) -> Tool:
    import onnxsim
    from onnxsim.onnxsim_cpp2py_export import _list_optimizers, _list_other_optimizers

    _check_skipped_names(skip, [*_list_optimizers(), *_list_other_optimizers()])
    if iterations:
        os.environ["ONNXSIM_FIXED_POINT_ITERS"] = str(iterations)
    return _from_proto_function(
        lambda model: onnxsim.simplify(model, skipped_optimizers=skip, include_subgraph=True)[0]
    )


def _from_proto_function(simplify: Callable[[onnx.ModelProto], onnx.ModelProto]) -> Tool:
    """Adapt a tool that works on a ModelProto, and inline the functions that it would leave alone."""

    def optimize(source: Path, target: Path) -> None:
        model = onnx.load(source)
        model = simplify(onnx.inliner.inline_local_functions(model) if model.functions else model)
        onnx.save(model, target, save_as_external_data=True, location=f"{target.name}.data")

    return optimize


def _check_skipped_names(skip: list[str], known: Collection[str]) -> None:
    for name in skip:
        if name not in known:
            raise ValueError(f"it has nothing named {name!r} to skip. {did_you_mean(name, known)}")


_TOOLS = {"onnxscript": _onnxscript, "onnxslim": _onnxslim, "onnxsim": _onnxsim}
