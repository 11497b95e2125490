"""The plan that every strategy returns, and how a node counts in one."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from onnx_seam.graph.index import Graph
from onnx_seam.graph.ops import DEQUANTIZE, QUANTIZE
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import Message
from partitioner.planning.devices.profile import FallbackReason
from partitioner.planning.devices.support import OperatorSupport


class Placement(NamedTuple):
    """One part: its nodes in order, copies of shared ones included."""

    device: str
    nodes: tuple[int, ...]
    exports: tuple[str, ...] = ()  # outputs that the user asked for, whether or not anything reads them
    precisions: tuple[tuple[int, str], ...] = ()  # of the nodes that --precision gives one


@dataclass(frozen=True)
class Plan:
    """The parts of a split in run order, with why nodes fell back and what to tell the user."""

    strategy: str  # as the manifest names it
    placements: list[Placement]
    fewest_parts: int | None = None  # no plan that meets the same demands has fewer
    notes: list[Message] = field(default_factory=list)
    fallbacks: dict[int, FallbackReason] = field(default_factory=dict)  # nodes not on the first device
    is_by_device: bool = False  # then each file is named after its device too
    support: OperatorSupport | None = None  # the devices' rules, if it was made to meet any
    warnings: list[Message] = field(default_factory=list)


def is_copyable(graph: Graph, index: int) -> bool:
    """Tell whether a node may be in several parts: it prepares a weight, or is a DequantizeLinear."""
    return index in graph.constant or graph.nodes[index].op_type == DEQUANTIZE


def counts_as_work(support: OperatorSupport, index: int) -> bool:
    """Tell whether a node counts towards min_island.

    A quantised group counts as one node, and what prepares or converts an operand does not count.
    """
    is_quantizer = support.graph.nodes[index].op_type == QUANTIZE
    is_fused = index in support.grouped and index not in support.groups
    return not (is_copyable(support.graph, index) or is_quantizer or is_fused)


def invalid_plan_error(cause: str) -> SeamError:
    return SeamError(f"the plan is not valid: {cause}", "This is a fault in onnx-seam. Please report it.")
