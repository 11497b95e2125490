"""Rewrite the tensors of a serialised model without parsing, or even reading, the rest.

Protobuf's own parser needs the whole file in memory. This walk follows only the fields that can lead
to a tensor, and describes its result as segments, most of which point back into the input.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

LENGTH_DELIMITED = 2
MAX_DEPTH = 100  # protobuf's own limit
RAW_DATA = 9  # the number of that field in a tensor
_LONGEST_SKIPPED = 2**14  # a length under this takes two bytes at most
_WINDOW = 1 << 12  # how much of the file is buffered
_LONGEST_HEADER = 15

# For each message, the fields that lead to tensors.
_ROUTES = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node", 5: "tensor"},
    "function": {7: "node"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
}


class WireError(ValueError):
    """The bytes are not a protobuf message."""


class Field(NamedTuple):
    """One protobuf field, by its offsets in the input."""

    number: int
    wire_type: int
    start: int  # of the tag
    payload: int
    end: int


class Span(NamedTuple):
    """Bytes of the input that pass through unchanged."""

    offset: int
    length: int


class Extent(NamedTuple):
    """Bytes of some other file."""

    path: Path
    offset: int
    length: int


Segment = bytes | Span | Extent


class WireReader:
    """Reads protobuf's wire format from a file, through a small buffer."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._window = b""
        self._window_start = 0

    def read(self, offset: int, length: int) -> bytes:
        at = offset - self._window_start
        if at >= 0 and at + length <= len(self._window):
            return self._window[at : at + length]
        self._file.seek(offset)
        data = self._file.read(length)
        if len(data) != length:
            raise WireError("the file ends early")
        return data

    def fields(self, position: int, end: int, least: int = 0) -> Iterator[Field]:
        """Yield the fields of the message between two offsets.

        To save time, most messages and strings of under `least` bytes are left out.
        """
        least = min(least, _LONGEST_SKIPPED)
        while position < end:
            if least and (position := self._past_short_fields(position, end, least)) == end:
                return
            at = position - self._window_start
            if at < 0 or at + min(_LONGEST_HEADER, end - position) > len(self._window):
                self._file.seek(position)
                self._window, self._window_start, at = self._file.read(_WINDOW), position, 0
            tag, after = _varint(self._window, at, 5)
            wire_type = tag & 7
            if wire_type == LENGTH_DELIMITED:
                length, after = _varint(self._window, after, 5)
            elif wire_type == 0:
                length = _varint(self._window, after, 10)[1] - after
            elif wire_type in (1, 5):
                length = 8 if wire_type == 1 else 4
            else:
                raise WireError(f"unexpected bytes at offset {position}")
            payload = position + after - at
            if payload + length > end:
                raise WireError(f"a field at offset {position} runs past the end")
            yield Field(tag >> 3, wire_type, position, payload, payload + length)
            position = payload + length

    def _past_short_fields(self, position: int, end: int, least: int) -> int:
        """Return the offset after a run of buffered fields that have under `least` bytes each.

        A graph is mostly small nodes, so this loop is what a large one costs to read.
        """
        window, start = self._window, self._window_start
        at, last = position - start, min(end - start, len(window)) - 3
        while 0 <= at <= last and window[at] & 0x87 == LENGTH_DELIMITED:
            length, header = window[at + 1], 2
            if length >= 0x80:
                length, header = length - 0x80 + (window[at + 2] << 7), 3
            if length >= least or start + at + header + length > end:
                break
            at += header + length
        return start + at


def _varint(data: bytes, at: int, longest: int) -> tuple[int, int]:
    """Decode a varint of at most `longest` bytes, and return it with the offset after it."""
    if at < len(data) and data[at] < 0x80:
        return data[at], at + 1
    value = 0
    for index, byte in enumerate(data[at : at + longest]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise WireError("a number is cut short or too long")


def field_header(number: int, length: int) -> bytes:
    """Encode the tag and the length of a length-delimited field."""
    encoded = bytearray()
    for value in (number << 3 | LENGTH_DELIMITED, length):
        while value > 0x7F:
            encoded.append(value & 0x7F | 0x80)
            value >>= 7
        encoded.append(value)
    return bytes(encoded)


def total_length(segments: Iterable[Segment]) -> int:
    return sum(len(segment) if isinstance(segment, bytes) else segment.length for segment in segments)


def rewrite_tensors(
    reader: WireReader,
    size: int,
    rewrite: Callable[[Field], list[Segment] | None],
    *,
    least: int = 0,
    worth_entering: Callable[[Field], bool] = lambda _: True,
) -> list[Segment]:
    """Return the model with each tensor for which `rewrite` gives segments replaced by them.

    A message passes through unread if it has under `least` bytes, or is not `worth_entering`.
    """

    def walk(message: str, start: int, end: int, depth: int) -> list[Segment] | None:
        if depth > MAX_DEPTH:
            raise WireError(f"messages nest more than {MAX_DEPTH} deep")
        routes = _ROUTES[message]
        segments: list[Segment] = []
        kept_from, tensors = start, 0
        shortest = 0 if message == "attribute" else least  # even an attribute's small tensors are counted
        for field in reader.fields(start, end, shortest):
            child = routes.get(field.number)
            if child is None or field.wire_type != LENGTH_DELIMITED:
                continue
            tensors += child == "tensor"
            if field.end - field.payload < least or not worth_entering(field):
                continue
            inner = rewrite(field) if child == "tensor" else walk(child, field.payload, field.end, depth + 1)
            if inner is not None:
                segments.append(Span(kept_from, field.start - kept_from))
                segments += [field_header(field.number, total_length(inner)), *inner]
                kept_from = field.end
        # Protobuf merges repeats of an attribute's one tensor, so its halves cannot be rewritten apart.
        if not segments or (message == "attribute" and tensors > 1):
            return None
        return [*segments, Span(kept_from, end - kept_from)]

    return walk("model", 0, size, 0) or [Span(0, size)]
