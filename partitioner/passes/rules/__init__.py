"""Rewrite rules: equivalent ways to compute the same thing. A rule knows nothing of devices."""

from partitioner.passes.rules import (
    activations,
    arithmetic,
    attention,
    batching,
    contrib,
    convolutions,
    defaults,
    einsum,
    layout,
    linear,
    means,
    norms,
    pools,
    ranks,
    recurrent,
    regions,
)

# Where several fit the same nodes and a device accepts them all, the first is used.
RULES = (
    *norms.RULES,
    *activations.RULES,
    *attention.RULES,
    *ranks.RULES,
    *regions.RULES,
    *batching.RULES,
    *defaults.RULES,
    *contrib.RULES,
    *einsum.RULES,
    *recurrent.RULES,
    *linear.RULES,
    *means.RULES,
    *pools.RULES,
    *convolutions.RULES,
    *arithmetic.RULES,
    *layout.RULES,
)
