"""Every rule. Where several fit the same nodes and a device accepts them all, the first is used."""

from partitioner.rewrite.rules import arithmetic, layout

RULES = (
    *arithmetic.RULES,
    *layout.RULES,
)
