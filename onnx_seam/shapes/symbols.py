"""Arithmetic on symbolic dimensions. None means that nothing can be said."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable

from onnx_seam.graph.tensors import Dim, Shape

_ANONYMOUS = "?#"
_LONGEST_NAME = 120


def hide_anonymous(size: Dim) -> Dim:
    """Return None for a symbol that was made up during inference, and any other size as it is."""
    return None if isinstance(size, str) and _ANONYMOUS in size else size


class Symbols:
    """Makes symbolic dimensions, and adds, multiplies, divides and broadcasts them.

    A symbol stands for a size, so it is never negative.
    """

    def __init__(self) -> None:
        self._count = 0  # of those that were made up
        self._products: dict[str, tuple[int, Counter[str]]] = {}
        self._broadcasts_from: dict[Dim, set[Dim]] = {}  # sizes that broadcast to the key
        self._broadcast_results: dict[frozenset[Dim], str] = {}

    def fresh(self) -> str:
        """Return a new anonymous symbol."""
        self._count += 1
        return f"{_ANONYMOUS}{self._count - 1}"

    def named(self, size: Dim) -> Dim:
        """Return a size as it is, or a new symbol if it is unknown."""
        return self.fresh() if size is None else size

    def clamped(self, size: str) -> str:
        """Return min(size, n) for some n of 1 or more. It broadcasts to `size` if it broadcasts at all."""
        result = self.fresh()
        self._broadcasts_from.setdefault(size, set()).add(result)
        return result

    def product(self, sizes: Iterable[Dim]) -> Dim:
        factors = self._factors(sizes)
        return factors and self._from_factors(*factors)

    def quotient(self, numerator: Iterable[Dim], denominator: Iterable[Dim]) -> Dim:
        """Divide one product by another, where that leaves no remainder."""
        top, bottom = self._factors(numerator), self._factors(denominator)
        if top is None or bottom is None or not bottom[0] or top[0] % bottom[0] or bottom[1] - top[1]:
            return None
        return self._from_factors(top[0] // bottom[0], top[1] - bottom[1])

    def total(self, sizes: Iterable[Dim]) -> Dim:
        """Return the sum of sizes, such as `past + n`."""
        sizes = list(sizes)
        number = sum(size for size in sizes if isinstance(size, int))
        terms = sorted(size for size in sizes if isinstance(size, str))
        if None in sizes or (terms and number < 0):
            return None
        name = " + ".join([*terms, str(number)] if number else terms)
        return number if not terms else name if len(name) <= _LONGEST_NAME else self.fresh()

    def broadcast(self, shapes: Iterable[Shape]) -> Shape:
        """Return the shape that these shapes broadcast to."""
        columns = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
        return tuple(self._broadcast_axis(set(column) - {1}) for column in columns)[::-1]

    def _factors(self, sizes: Iterable[Dim]) -> tuple[int, Counter[str]] | None:
        """Write a product of sizes as a number and the powers of its symbols."""
        number, symbols = 1, Counter[str]()
        for size in sizes:
            if size is None:
                return None
            if isinstance(size, int):
                number *= size
            else:
                scale, inner = self._products.get(size) or (1, Counter([size]))
                number, symbols = number * scale, symbols + inner
        return number, symbols

    def _from_factors(self, number: int, symbols: Counter[str]) -> Dim:
        """Return the dimension, such as `2*b*n`, for a number and the powers of some symbols."""
        if not symbols or not number:
            return number if abs(number) < 2**63 else None
        if number < 0 or symbols.total() > 8:
            return None
        terms = sorted(symbols.elements())
        if number == 1 and len(terms) == 1:
            return terms[0]
        factors = [f"({term})" if "+" in term or "-" in term else term for term in terms]
        name = "*".join(factors if number == 1 else [str(number), *factors])
        self._products[name] = number, symbols
        return name

    def _broadcast_axis(self, sizes: set[Dim]) -> Dim:
        """Return what sizes other than 1 broadcast to. The same symbols always give the same result."""
        fixed = [size for size in sizes if isinstance(size, int)]
        if fixed or not sizes:
            return min(fixed, default=1)
        if None in sizes:
            return None
        for size in sorted(sizes, key=str):
            if sizes - {size} <= self._broadcasts_from.get(size, set()):
                return size
        key = frozenset(sizes)
        if key not in self._broadcast_results:
            self._broadcast_results[key] = self.fresh()
            self._broadcasts_from[self._broadcast_results[key]] = set(sizes)
        return self._broadcast_results[key]
