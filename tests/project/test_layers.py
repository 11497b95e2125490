"""Imports run one way: a folder may import only from itself and from those listed before it."""

import ast
import graphlib
from pathlib import Path

import pytest

import partitioner
import verifier

ROOT = Path(__file__).parents[2]
FOLDERS = {
    "partitioner": "common options model runtime shapes inputs metrics parts layers planning rewrite api cli",
    "verifier": "results running judging diagnosis report api suites",
}
ENTRY_POINTS = {"partitioner.__main__", "verifier.__main__", "verifier.cli", "verifier.pytest_plugin"}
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


def test_every_module_but_the_entry_points_is_in_a_layer():
    assert {module for module in INNER if folder_of(module) not in LAYERS} == ENTRY_POINTS


def test_no_folder_imports_from_a_later_one():
    backwards = [
        (module, name)
        for module in INNER.keys() - ENTRY_POINTS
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
        assert not list((ROOT / "tests" / package).glob("test_*.py"))


def test_only_the_backend_and_the_op_list_import_onnxruntime():
    users = {module for module in MODULES if any(name.startswith("onnxruntime") for name in imports(module))}
    assert users == {
        "partitioner.runtime.ort",
        "partitioner.runtime.providers",
        "partitioner.planning.devices.op_names",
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
