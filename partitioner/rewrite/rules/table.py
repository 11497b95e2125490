"""Every rule. Where several fit the same nodes and a device accepts them all, the first is used."""

from partitioner.rewrite.rules import activations, arithmetic, attention, layout, linear, means, norms, ranks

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
