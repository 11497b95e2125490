"""Rewrite rules: equivalent ways to compute the same thing. A rule knows nothing of devices."""

from partitioner.passes.rules import activations, arithmetic, attention, layout, linear, means, norms, ranks

# Where several fit the same nodes and a device accepts them all, the first is used.
RULES = (
    *norms.RULES,
    *activations.RULES,
    *attention.RULES,
    *ranks.RULES,
    *linear.RULES,
    *means.RULES,
    *arithmetic.RULES,
    *layout.RULES,
)
