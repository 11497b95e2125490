"""Find the cause when a compiler refuses a part.

If it fails, crashes or hangs, delta debugging reduces the part to a few nodes, and one of those falls back.
If it leaves out a node that it supports inside a fusion group, such as the Erf in a Gelu, that group is
found and kept whole.
"""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from onnx_seam.backends.compiler import Compiler, CompileResult
from onnx_seam.sensitivity.delta_debug import MAX_MINIMIZED, delta_debug, minimized
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import Message, counted
from onnx_seam.util.progress import step_counter
from partitioner.planning.compilers.query import CapabilityQuery, Pattern
from partitioner.planning.cost_model import CostModel
from partitioner.planning.devices.support import OperatorSupport
from partitioner.planning.plan import counts_as_work, is_copyable

logger = logging.getLogger(__name__)

_MAX_FAILURES = 64  # distinct ones for one compiler; beyond that, the fault is not the model's
_WAYS_FOR_A_HANG = 8  # more and smaller trials, as each one that hangs takes the whole time limit
_MAX_OPS_NAMED = 8
_FUSION_RADIUS = 4  # how many working nodes away a fusion group's members are looked for
_MAX_FUSION_CANDIDATES = 24


class _KnownFailure(NamedTuple):
    """A minimal subgraph on which a compiler fails."""

    pattern: Pattern
    reason: Message
    hanging_types: list[object] | None  # of its tensors, if the compiler hangs on it


# A rewritten graph mostly has the same failures, which are then not searched for again.
_known_failures: WeakKeyDictionary[Compiler, list[_KnownFailure]] = WeakKeyDictionary()


class FailureReducer:
    """Reduces a failed compile or run to a few nodes, and rejects one of them wherever they occur."""

    def __init__(self, query: CapabilityQuery, cost_model: CostModel) -> None:
        self._query, self._cost_model, self._graph = query, cost_model, query.support.graph
        self._known_failures = _known_failures.setdefault(query.compiler, [])
        self._pins = query.support.pins()

    def reduce(self, nodes: Sequence[int], result: CompileResult) -> None:
        """Reject at least one of these nodes, whose compile failed with `result`."""
        query, refusals = self._query, self._query.support.refusals
        self._require_model_at_fault(result)
        with step_counter(f"Finding what {query.compiler.name} fails to {query.action}") as self._count_trial:
            for failure in self._known_failures:
                if failure.reason.kind is query.failure_kind:
                    self._reject_occurrences(failure)
            # In a quantised model, a compiler may fuse some float nodes into an integer op.
            for index in () if query.support.groups else filter(query.needs_quantizing, nodes):
                query.reject(index)
            if query.support.refusals > refusals or not all(map(query.may_run, nodes)):
                return
            logger.info(
                "%s: reducing a %s failure of %s", query.device, query.action, counted(len(nodes), "node")
            )
            group, result = self._minimize(nodes, result)
            self._require_model_at_fault(result)
            reason = query.failure_kind(
                compiler=query.compiler.name, ops=self._describe_ops(group), words=result.error
            )
            self._reject_one(group, reason)
            failure = _KnownFailure(
                Pattern.of(self._graph, group),
                reason,
                self._tensor_types(group) if result.timed_out else None,
            )
            self._known_failures.append(failure)
            if len(group) <= MAX_MINIMIZED:
                self._reject_occurrences(failure)

    def _require_model_at_fault(self, result: CompileResult) -> None:
        """Raise if a failure is due to the compiler's options, so that moving nodes is no answer to it."""
        query = self._query
        if result.missing_option or len(self._known_failures) == _MAX_FAILURES:
            raise SeamError(
                f"{query.compiler.name} cannot {query.action} {self._graph.model.name}: {result.error}",
                result.missing_option or "It fails on almost anything. Check its options.",
            )

    def _fails(self, nodes: Sequence[int]) -> bool:
        self._count_trial()
        return self._query.compile(nodes).error is not None

    def _minimize(self, nodes: Sequence[int], result: CompileResult) -> tuple[list[int], CompileResult]:
        """Delta-debug the nodes down to a few that still fail, and return those and their result."""
        graph, support = self._graph, self._query.support
        expand = self._query.subgraphs.with_qdq_and_constants
        followers = {member for members in support.groups.values() for member in members[1:]}
        leaders = [index for index in nodes if not is_copyable(graph, index) and index not in followers]
        ways = _WAYS_FOR_A_HANG if result.timed_out else 2
        minimal = delta_debug(leaders, lambda some: self._fails(expand(some)), ways) if leaders else []
        group = expand(minimal)
        if not group or not self._fails(group):  # then it is in how the part was put together
            group = list(nodes)
        group = [index for index in group if graph.nodes[index].op_type != "Constant"] or group
        if len(group) <= MAX_MINIMIZED and any(index in graph.constant for index in group):
            constants = [index for index in group if index in graph.constant]
            if self._fails(constants):
                group = minimized(constants, self._fails, constants)
        reduced = self._query.compile(group)
        return group, reduced if reduced.error else result

    def _reject_occurrences(self, failure: _KnownFailure) -> None:
        """Reject a node in each occurrence of a known failure that fails too."""
        query = self._query
        for group in failure.pattern.occurrences(self._graph):
            # To confirm each occurrence of a hang would take the whole time limit every time.
            if all(map(query.may_run, group)) and (
                failure.hanging_types == self._tensor_types(group) or self._fails(group)
            ):
                self._reject_one(group, failure.reason)

    def _reject_one(self, group: list[int], reason: Message) -> None:
        index = self._cheapest_to_reject(group)
        logger.info("%s: %r falls back, as %s", self._query.device, self._graph.label(index), reason)
        self._query.reject(index, reason)

    def _cheapest_to_reject(self, group: list[int]) -> int:
        """Choose the node to reject. Any will do, as a minimal group compiles without it."""
        if len(group) > MAX_MINIMIZED:
            # It is probably too large for the compiler, so keep most of it together.
            group = group[-len(group) // 4 :]

        def cost(index: int) -> tuple[bool, bool, float]:
            support = self._query.support
            is_attached = is_copyable(self._graph, index) or (
                index in support.grouped and index not in support.groups
            )
            move_cost = self._cost_model.move_cost([index], lambda other: not self._query.may_run(other))
            return index in self._pins, is_attached, move_cost

        return min(group, key=cost)

    def _tensor_types(self, group: list[int]) -> list[object]:
        graph, types = self._graph, self._query.support.types
        return [types[name] for index in group for name in (*graph.reads[index], *graph.writes[index])]

    def _describe_ops(self, group: list[int]) -> str:
        """Name the group's ops, for a message."""
        ops = [self._graph.nodes[index].op_type for index in group]
        if len(ops) > _MAX_OPS_NAMED:
            return f"{len(ops)} nodes from {ops[0]} to {ops[-1]}"
        return ops[0] if len(ops) == 1 else f"{', '.join(ops)} together"


def find_fusion_group(query: CapabilityQuery, index: int, part: Collection[int]) -> bool:
    """Look for neighbours with which the compiler takes a node that it left out of `part`.

    If there are any, record the fusion group and its other occurrences, and return True.
    """
    support, graph = query.support, query.support.graph
    neighbors = _neighborhood(query, index)

    def is_supported(nodes: Sequence[int]) -> bool:
        result = query.compile(query.subgraphs.with_qdq_and_constants(nodes))
        return not result.failure and index not in query.unsupported_nodes(result)

    if all(other in part for other in neighbors) or not is_supported(neighbors):
        return False
    group = query.subgraphs.with_qdq_and_constants(
        minimized(neighbors, is_supported, reversed(neighbors[1:]))
    )
    group = [member for member in group if member not in graph.constant]
    if all(member in part for member in group) or not _add_fusion_group(support, group):
        return False
    ops = ", ".join(graph.op_types[member] for member in group)
    logger.info("%s: %r is supported only in the fusion group %s", query.device, graph.label(index), ops)
    for occurrence in Pattern.of(graph, group).occurrences(graph):
        if all(map(query.may_run, occurrence)):
            _add_fusion_group(support, occurrence)
    return True


def _neighborhood(query: CapabilityQuery, start: int) -> list[int]:
    """Return the node, and then the working nodes around it that the device may run, the nearest first."""
    support, graph = query.support, query.support.graph
    live, distance, pending = set(graph.live), {start: 0}, [start]
    for index in pending:
        for other in graph.neighbors(index):
            if (
                other in live
                and other not in distance
                and other not in graph.constant
                and query.may_run(other)
            ):
                distance[other] = distance[index] + counts_as_work(support, other)
                if distance[other] < _FUSION_RADIUS:
                    pending.append(other)
    working = [index for index in distance if index == start or counts_as_work(support, index)]
    return sorted(working, key=distance.__getitem__)[:_MAX_FUSION_CANDIDATES]


def _add_fusion_group(support: OperatorSupport, group: list[int]) -> bool:
    """Record a fusion group, joined with those that it overlaps.

    Return False if it was known already, or cannot run as one step because a node outside it comes between.
    """
    graph = support.graph
    # A DequantizeLinear in front is copied for each reader anyway.
    members = {i for i in group if not is_copyable(graph, i) or set(graph.predecessors(i)) & set(group)}
    overlapping = [known for known in support.fusion_groups if members.intersection(known)]
    members = members.union(
        *overlapping, *(qdq_group for qdq_group in support.groups.values() if members.intersection(qdq_group))
    )
    readers = {after for index in members for after in graph.successors(index)}.intersection(graph.live)
    if sorted(members) in overlapping or any(after < max(members) for after in readers - members):
        return False
    support.fusion_groups[:] = [
        *(known for known in support.fusion_groups if known not in overlapping),
        sorted(members),
    ]
    return True
