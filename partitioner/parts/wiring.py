"""How parts connect, by the names of their inputs and outputs."""

from __future__ import annotations

import heapq
from collections.abc import Collection

from partitioner.parts.findings import Finding, Problem
from partitioner.parts.part import Part


def made_by(parts: list[Part]) -> set[str]:
    """Return the outputs that some part computes, and does not just pass on."""
    return {name for part in parts for name in part.outputs if name not in part.inputs}


def in_run_order(parts: list[Part], inputs: Collection[str]) -> list[Part]:
    made = made_by(parts)
    waiting = [
        {name for name in (*part.inputs, *part.defaults) if name in made and name not in inputs}
        for part in parts
    ]
    readers: dict[str, list[int]] = {}
    for position, names in enumerate(waiting):
        for name in names:
            readers.setdefault(name, []).append(position)
    ready = [position for position, names in enumerate(waiting) if not names]
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for name in parts[order[-1]].graph.outputs:
            for reader in readers.pop(name, ()):
                waiting[reader].remove(name)
                if not waiting[reader]:
                    heapq.heappush(ready, reader)
    # Parts in a cycle go last, where the wiring check names what they wait for.
    return [parts[position] for position in order] + [
        p for p, names in zip(parts, waiting, strict=True) if names
    ]


def wiring_problems(parts: list[Part], inputs: Collection[str], outputs: Collection[str]) -> list[Finding]:
    problems = []
    available = set(inputs)
    for part in parts:
        for name in part.inputs:
            if name not in available:
                problems.append(Finding(part.file, name, Problem.UNFED(tensor=name)))
        available.update(part.outputs)
    missing = [name for name in outputs if name not in available]
    return problems + [Finding(parts[-1].file, name, Problem.UNMADE(tensor=name)) for name in missing]
