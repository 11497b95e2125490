"""Read the names of ops and domains in a profile, and catch typing mistakes in them."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

import onnx

from partitioner.common.errors import did_you_mean
from partitioner.common.textfiles import Table
from partitioner.model import protos
from partitioner.model.graph import Graph
from partitioner.planning.devices.profile import ANY_DOMAIN, OpKey
from partitioner.runtime.registry import has_onnxruntime

_STANDARD_DOMAINS = ("ai.onnx", "ai.onnx.ml", "com.microsoft")


class OpNames:
    """Resolves op names, in any letter case, against the standard, the model and onnxruntime."""

    def __init__(self, graph: Graph) -> None:
        schemas = onnx.defs.get_all_schemas()
        self._standard = {schema.name for schema in schemas if not schema.domain}
        used = {node.op_type for node in protos.all_nodes(graph.model.proto)}
        self._names = {name.lower(): name for name in (*sorted(used), *(schema.name for schema in schemas))}
        self._domains = {*_STANDARD_DOMAINS, *protos.opsets_of(graph.model.proto)}
        self._exact = used | self._standard

    def find(self, text: str) -> str | None:
        text = text.strip()
        if text.lower() not in self._names and has_onnxruntime():
            from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

            self._names = {
                schema.name.lower(): schema.name for schema in get_all_operator_schema()
            } | self._names
        return text if text in self._exact else self._names.get(text.lower())

    def name(self, text: str, table: Table) -> str:
        name = self.find(text)
        if name is None:
            remedy = "Write a custom op with its domain: my.domain::MyOp"
            raise table.error(f"unknown op {text!r}", did_you_mean(text, self._names.values()) + remedy)
        return name

    def type_of(self, text: str, table: Table) -> str:
        """Read an op that is the key of a table. Those go by op type, in whatever domain."""
        return next(op for _, op in self.keys([text], table))

    def domain(self, text: str, table: Table) -> str:
        """Any domain may be a vendor's own, so only a near miss of a known one is refused."""
        text = text.strip()
        if text not in self._domains and (
            near := difflib.get_close_matches(text, sorted(self._domains), 1, 0.9)
        ):
            raise table.error(f"unknown domain {text!r}", f"Did you mean {near[0]!r}?")
        return "" if text == "ai.onnx" else text

    def keys(self, texts: Iterable[str], table: Table) -> frozenset[OpKey]:
        keys = set()
        for text in texts:
            domain, _, op = text.strip().replace("::", ".").rpartition(".")
            if domain:
                op = self.name(op, table) if domain in _STANDARD_DOMAINS else self.find(op) or op
                keys.add((self.domain(domain, table), op))
            else:
                op = self.name(op, table)
                keys.add(("" if op in self._standard else ANY_DOMAIN, op))
        return frozenset(keys)
