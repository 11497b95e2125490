"""Choose what to give up, so as to be rid of enough error at the least price."""

from __future__ import annotations

from collections.abc import Sequence


def cheapest_cover(burdens: Sequence[float], prices: Sequence[float], excess: float) -> list[int]:
    """Return items whose burdens add up to `excess`, or all that have any, if that is not enough.

    They are taken by burden for price. At each step, the cheapest item that would finish alone is tried too.
    """
    order = sorted(
        (at for at, burden in enumerate(burdens) if burden > 0), key=lambda at: prices[at] / burdens[at]
    )
    options, left = [], excess
    for count, at in enumerate(order):
        if left <= 0:
            break
        if enough := [other for other in order[count:] if burdens[other] >= left]:
            options.append(
                _without_spares(
                    [*order[:count], min(enough, key=prices.__getitem__)], burdens, prices, excess
                )
            )
        left -= burdens[at]
    return min(
        options, key=lambda option: sum(prices[at] for at in option), default=order if excess > 0 else []
    )


def _without_spares(
    chosen: list[int], burdens: Sequence[float], prices: Sequence[float], excess: float
) -> list[int]:
    spare, kept = sum(burdens[at] for at in chosen) - excess, []
    for at in sorted(chosen, key=lambda at: -prices[at]):
        if burdens[at] <= spare:
            spare -= burdens[at]
        else:
            kept.append(at)
    return kept
