"""Single nodes with random opsets, attributes and operands. Many are not valid: a runtime must tell which."""

from tests.support.random_nodes import data_movement, layers
from tests.support.random_nodes.generator import FAMILIES, random_node

__all__ = ["FAMILIES", "data_movement", "layers", "random_node"]
