"""When a compiler accepts nodes and then fails, crashes or hangs: find on which, and move one away."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from onnx_seam.backends.compiler import Compiler, CompileResult
from onnx_seam.sensitivity.delta_debug import MOST_MINIMIZED, delta_debug, minimized
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import Message
from onnx_seam.util.progress import counting
from partitioner.planning.compilers.query import CapabilityQuery, Pattern
from partitioner.planning.cost_model import CostModel
from partitioner.planning.devices.profile import Rejection
from partitioner.planning.plan import is_copyable

_MOST_KINDS = 64  # of choke; beyond that, the fault is not the model's
_WAYS_AROUND_A_HANG = 8
_MOST_OPS_NAMED = 8


class _Choke(NamedTuple):
    pattern: Pattern
    reason: Message
    hanging_types: list[object] | None  # of its tensors, if it is one that hangs


# A rewritten graph mostly has the same trouble spots, which are then not searched for again.
_known: WeakKeyDictionary[Compiler, list[_Choke]] = WeakKeyDictionary()


class FailureReducer:
    def __init__(self, device: CapabilityQuery, prices: CostModel) -> None:
        self._device, self._prices, self._graph = device, prices, device.support.graph
        self._known, self._pins = _known.setdefault(device.compiler, []), device.support.pins()

    def cure(self, nodes: Sequence[int], answer: CompileResult) -> None:
        """Refuse at least one of these nodes, on which the compiler gave this answer."""
        device, hint = self._device, self._device.compiler.missing_setting
        if hint or len(self._known) == _MOST_KINDS:
            words = str(answer.trouble).removesuffix(hint).strip()
            raise SeamError(
                f"{device.compiler.name} cannot compile {self._graph.model.name}: {words}",
                hint or "It fails on almost anything. Check its options.",
            )
        with counting(f"Finding what {device.compiler.name} chokes on") as self._count:
            for choke in self._known:
                self._cure_repeats(choke)
            if not all(map(device.may_run, nodes)):
                return
            group, answer = self._smallest(nodes, answer)
            reason = Rejection.CHOKES(
                compiler=device.compiler.name, ops=self._ops(group), words=answer.trouble
            )
            device.refuse(self._cheapest(group), reason)
            choke = _Choke(
                Pattern.of(self._graph, group), reason, self._types(group) if answer.has_hung else None
            )
            self._known.append(choke)
            if len(group) <= MOST_MINIMIZED:
                self._cure_repeats(choke)

    def _chokes(self, nodes: Sequence[int]) -> bool:
        self._count()
        return self._device.ask(nodes).trouble is not None

    def _smallest(self, nodes: Sequence[int], answer: CompileResult) -> tuple[list[int], CompileResult]:
        """Narrow the nodes down to a few that still choke the compiler, and give its answer on those."""
        graph, prepared, support = self._graph, self._device.excerpts.prepared, self._device.support
        followers = {member for members in support.groups.values() for member in members[1:]}
        steps = [index for index in nodes if not is_copyable(graph, index) and index not in followers]
        ways = _WAYS_AROUND_A_HANG if answer.has_hung else 2
        run = delta_debug(steps, lambda some: self._chokes(prepared(some)), ways) if steps else []
        group = prepared(run)
        if not group or not self._chokes(group):  # then it is in how the part was put together
            group = list(nodes)
        group = [index for index in group if graph.nodes[index].op_type != "Constant"] or group
        if len(group) <= MOST_MINIMIZED and any(index in graph.constant for index in group):
            constants = [index for index in group if index in graph.constant]
            if self._chokes(constants):
                group = minimized(constants, self._chokes, constants)
        own = self._device.ask(group)
        return group, own if own.trouble else answer

    def _cure_repeats(self, choke: _Choke) -> None:
        device = self._device
        for group in choke.pattern.repeats(self._graph):
            # To see each repeat of a hang hang would take the whole time limit every time.
            if all(map(device.may_run, group)) and (
                choke.hanging_types == self._types(group) or self._chokes(group)
            ):
                device.refuse(self._cheapest(group), choke.reason)

    def _cheapest(self, group: list[int]) -> int:
        """Choose the node to refuse. Any will do, as a smallest group compiles without it."""
        if len(group) > MOST_MINIMIZED:
            # It is probably too large for the compiler, so keep most of it together.
            group = group[-len(group) // 4 :]

        def price(index: int) -> tuple[bool, bool, float]:
            support = self._device.support
            is_attached = is_copyable(self._graph, index) or (
                index in support.grouped and index not in support.groups
            )
            moving = self._prices.of_moving([index], lambda other: not self._device.may_run(other))
            return index in self._pins, is_attached, moving

        return min(group, key=price)

    def _types(self, group: list[int]) -> list[object]:
        graph, types = self._graph, self._device.support.types
        return [types[name] for index in group for name in (*graph.reads[index], *graph.writes[index])]

    def _ops(self, group: list[int]) -> str:
        ops = [self._graph.nodes[index].op_type for index in group]
        if len(ops) > _MOST_OPS_NAMED:
            return f"{len(ops)} nodes from {ops[0]} to {ops[-1]}"
        return ops[0] if len(ops) == 1 else f"{', '.join(ops)} together"
