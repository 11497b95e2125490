"""Items are worked on together, and yet in order and with bounded memory."""

import itertools
import threading

import pytest

from onnx_seam.util.threads import in_threads


def test_results_come_in_order_though_the_first_item_ends_last():
    second_has_ended = threading.Event()

    def work(number):
        has_overlapped = second_has_ended.wait(30) if number == 0 else True
        second_has_ended.set()
        return number, has_overlapped

    assert list(in_threads(work, range(3), 2)) == [(0, True), (1, True), (2, True)]


def test_only_a_few_items_are_drawn_ahead():
    items = itertools.count()
    assert next(in_threads(str, items, 2)) == "0" and next(items) <= 5


def test_an_error_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        list(in_threads(lambda number: 1 / number, [1, 0, 2], 2))
