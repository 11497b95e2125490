"""Tell whether prepacking changes what a model computes."""

from __future__ import annotations

from onnx import ModelProto

from partitioner.model import protos

# Unpacked, these expand their weights to floats at every run, and ignore their `accuracy_level`.
_PACKED_OPS = frozenset({"MatMulNBits", "QMoE"})


def depends_on_packing(model: ModelProto) -> bool:
    return any(node.op_type in _PACKED_OPS for node in protos.all_nodes(model))
