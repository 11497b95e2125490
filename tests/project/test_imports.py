"""Imports run one way: a folder may import only from itself and from those listed before it."""

import ast
import graphlib
from pathlib import Path

import pytest

import partitioner
import verifier

ROOT = Path(__file__).parents[2]
FOLDERS = {
    "onnx_seam": "util workers toolchains cli graph backends shapes data loop chain compare sensitivity",
    "partitioner": "options opsets precision planning passes api commands cli __main__",
    "verifier": "options results job samples executors verdict diagnosis report api cli suites "
    "pytest_plugin __main__",
}
LAYERS = [f"{package}.{folder}" for package, folders in FOLDERS.items() for folder in folders.split()]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in FOLDERS
    for path in (ROOT / package).rglob("*.py")
}


def imports(module):
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def folder_of(module):
    return ".".join(module.split(".")[:2])


INNER = {
    module: {name for name in imports(module) if name in MODULES and "." in name}
    for module in MODULES
    if "." in module
}


def test_every_module_is_in_a_layer():
    assert {module for module in INNER if folder_of(module) not in LAYERS} == set()


def test_no_folder_imports_from_a_later_one():
    backwards = [
        (module, name)
        for module in INNER
        for name in INNER[module]
        if LAYERS.index(folder_of(name)) > LAYERS.index(folder_of(module))
    ]
    assert backwards == []


def test_no_modules_import_each_other():
    assert len(list(graphlib.TopologicalSorter(INNER).static_order())) == len(INNER)


def test_tests_mirror_the_folders():
    for package, folders in FOLDERS.items():
        tested = {path.parent.name for path in (ROOT / "tests" / package).glob("*/test_*.py")}
        assert tested <= set(folders.split())
        for path in (ROOT / "tests" / package).glob("test_*.py"):
            assert (ROOT / package / path.name.removeprefix("test_")).exists()


@pytest.mark.slow
def test_of_the_verifier_only_the_suites_import_the_partitioner():
    users = {
        folder_of(module)
        for module in MODULES
        if not module.startswith("partitioner") and any(n.startswith("partitioner") for n in imports(module))
    }
    assert users == {"verifier.suites"}


@pytest.mark.slow
def test_only_the_backend_the_op_list_and_the_quantiser_import_onnxruntime():
    users = {module for module in MODULES if any(name.startswith("onnxruntime") for name in imports(module))}
    assert users == {
        "onnx_seam.backends.arena",
        "onnx_seam.backends.ort",
        "onnx_seam.toolchains.ort",
        "onnx_seam.toolchains.providers",
        "partitioner.planning.devices.reader",
        "partitioner.precision.formats",
    }


@pytest.mark.parametrize(
    ("package", "names"),
    [
        (partitioner, "Manifest SeamError extract merge partition"),
        (verifier, "Chain Result SeamError assert_equivalent verify"),
    ],
)
def test_the_public_names_are_these(package, names):
    assert [getattr(package, name).__name__ for name in package.__all__] == names.split()
