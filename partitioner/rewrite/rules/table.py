"""Every rule. Where several fit the same nodes and a device accepts them all, the first is used."""

from partitioner.rewrite.rules import arithmetic, layout, means

RULES = (
    *means.RULES,
    *arithmetic.RULES,
    *layout.RULES,
)
