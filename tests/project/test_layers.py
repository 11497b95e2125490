"""Imports run one way: a module may import only from its own layer and those listed before it."""

import ast
import graphlib
from pathlib import Path

import pytest

import partitioner
import verifier

ROOT = Path(__file__).parents[2]
LAYERS = [
    "partitioner: errors choices lazy progress notation textfiles",
    "partitioner: tensors protos closeness sizes",
    "partitioner: storage",
    "partitioner: graph manifest samsung",
    "partitioner: runtime",
    "partitioner: shapes inputs",
    "partitioner: plan costs devices",
    "partitioner: strategies",
    "partitioner: slicing assembly checks writer describing",
    "partitioner: optimize planning boundary subgraph",
    "partitioner: api extraction inspection",
    "partitioner: cli __main__",
    "verifier: tolerance metrics results precision evidence",
    "verifier: parts backends board structure caveats",
    "verifier: chain walk compare execution",
    "verifier: blame collecting tracing culprit profiling verification provenance",
    "verifier: report",
    "verifier: api",
    "verifier: suites pytest_plugin cli __main__",
]
RANK = {f"{line.split(':')[0]}.{name}": rank for rank, line in enumerate(LAYERS) for name in line.split()[1:]}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("partitioner", "verifier")
    for path in (ROOT / package).rglob("*.py")
}


def imports(module):
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def rank(module):
    return RANK[".".join(module.split(".")[:2])]


INNER = {
    module: {name for name in imports(module) if name in MODULES and "." in name}
    for module in MODULES
    if "." in module
}


def test_no_module_imports_from_a_later_layer():
    assert [
        (module, name) for module, names in INNER.items() for name in names if rank(name) > rank(module)
    ] == []


def test_no_modules_import_each_other():
    assert len(list(graphlib.TopologicalSorter(INNER).static_order())) == len(INNER)


def test_only_the_backend_and_the_op_list_import_onnxruntime():
    users = {module for module in MODULES if any(name.startswith("onnxruntime") for name in imports(module))}
    assert users == {"partitioner.runtime.ort", "partitioner.devices.reading"}


@pytest.mark.parametrize(
    ("package", "names"),
    [
        (partitioner, "Manifest SeamError extract partition"),
        (verifier, "Chain Result SeamError assert_equivalent verify"),
    ],
)
def test_the_public_names_are_these(package, names):
    assert [getattr(package, name).__name__ for name in package.__all__] == names.split()
