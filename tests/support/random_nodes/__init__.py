"""Single nodes with random opsets, attributes and operands. Many are not valid: a runtime must judge them."""

from tests.support.random_nodes import layers, movers
from tests.support.random_nodes.dice import FAMILIES, random_node

__all__ = ["FAMILIES", "layers", "movers", "random_node"]
