"""Delta debugging, on sets whose failing items are known."""

import pytest

from onnx_seam.sensitivity.delta_debug import delta_debug, first_failure


@pytest.mark.parametrize("ways", [2, 4])
@pytest.mark.parametrize("cause", [[0], [99], [37], [40, 41], [10, 17, 30]], ids=str)
def test_it_finds_just_the_items_that_fail_together(cause, ways):
    assert delta_debug(range(100), set(cause).issubset, ways) == cause
    assert first_failure(range(100), set(cause).issubset, ways) == cause[-1] + 1


def test_one_item_among_a_thousand_takes_few_trials():
    trials = []
    assert delta_debug(range(1000), lambda items: trials.append(items) or 777 in items) == [777]
    assert len(trials) <= 21  # doubling and then halving, ten steps each, and one to find the start
