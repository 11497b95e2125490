"""Notice when a pass proves little, because the outputs hardly depend on anything."""

from __future__ import annotations

from collections.abc import Iterator

from partitioner.common.errors import quoted
from partitioner.common.notation import natural_key
from verifier.running.glimpses import Glimpse, joined

NEAR_ZERO = 1e-4
_IDLE_BELOW = 0.01


class Evidence:
    """Keeps a fixed amount for each output, however many samples there are."""

    def __init__(self) -> None:
        self._samples = 0
        self._seen: dict[str, Glimpse] = {}
        self._stuck: set[str] = set()
        self._empty: set[str] = set()
        self._varied: set[str] = set()

    def add(self, glimpses: dict[str, Glimpse], stuck: set[str], empty: set[str]) -> None:
        self._empty = self._empty & empty if self._samples else empty
        self._stuck = self._stuck & stuck if self._samples else stuck
        self._samples += 1
        for name, new in glimpses.items():
            old = self._seen.get(name, new)
            if old.digest != new.digest:
                self._varied.add(name)
            self._seen[name] = joined(old, new)._replace(digest=old.digest)

    @property
    def has_finite_output(self) -> bool:
        return any(seen.size for seen in self._seen.values())

    @property
    def has_idle_output(self) -> bool:
        """As a detector's is, where it finds nothing."""
        return any(
            seen.low == seen.high or max(-seen.low, seen.high) < _IDLE_BELOW for seen in self._seen.values()
        )

    def warnings(self) -> Iterator[str]:
        if self._stuck:
            yield (
                f"the model ran only with {quoted(sorted(self._stuck))} at 1, so a match proves little; "
                "give real sizes with --dim or --shape"
            )
        if self._empty:
            yield (
                f"every sample left {quoted(sorted(self._empty, key=natural_key), 2)} empty, so what reads "
                "that was not tested; if it is a cache, fill it with --steps, or give one with --inputs"
            )
        weak: dict[str, list[str]] = {}
        for name, seen in self._seen.items():
            if not seen.size:
                weak.setdefault("empty or never finite", []).append(name)
            elif seen.low == seen.high and seen.size > 1:
                weak.setdefault("constant", []).append(name)
            elif 0 < max(-seen.low, seen.high) < NEAR_ZERO:
                weak.setdefault(f"near zero (below {NEAR_ZERO:g})", []).append(name)
            elif self._samples > 1 and name not in self._varied:
                weak.setdefault("the same for every sample", []).append(name)
        for fault, names in weak.items():
            subject = (
                f"the output {quoted(names)} is" if len(names) == 1 else f"the outputs {quoted(names)} are"
            )
            yield (
                f"{subject} {fault} on these inputs, so a match there proves little; "
                "try real data with --inputs"
            )
