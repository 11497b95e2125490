"""Delta debugging, on sets whose failing items are known."""

import pytest

from onnx_seam.sensitivity.delta_debug import delta_debug, failing_group, first_failure


@pytest.mark.parametrize("ways", [2, 4])
@pytest.mark.parametrize("cause", [[0], [99], [37], [40, 41], [10, 17, 30]], ids=str)
def test_it_finds_just_the_items_that_fail_together(cause, ways):
    assert delta_debug(range(100), set(cause).issubset, ways) == cause
    assert first_failure(range(100), set(cause).issubset, ways) == cause[-1] + 1


def test_one_item_among_a_thousand_takes_few_trials():
    trials = []
    assert delta_debug(range(1000), lambda items: trials.append(items) or 777 in items) == [777]
    assert len(trials) <= 21  # doubling and then halving, ten steps each, and one to find the start


@pytest.mark.parametrize(
    "cause", [[0], [499], [200, 201], [3, 480], [10, 11, 13, 14], [0, 90, 91, 250, 377, 499]], ids=str
)
def test_a_group_is_found_however_far_apart_its_items_lie(cause):
    trials = []

    def fails(items):
        trials.append(items)
        return set(cause) <= set(items)

    assert failing_group(range(cause[-1] + 1), fails, most=6, growth=8) == cause
    assert len(trials) <= 13 * len(cause)  # 1, 8 and 64 items, nine halvings, and the group so far


def test_a_group_that_is_too_large_is_given_up():
    assert failing_group(range(100), lambda items: len(items) == 100, most=6) is None
