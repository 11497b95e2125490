"""Find where an error comes from: pair layers, measure each one's effect, and delta debugging.

`layers.py` says what a layer is. `matching.py` and `pairing.py` find each one in the source, and
`layer_runner.py` does so along a whole chain. `effects.py` and `layer_costs.py` measure what they cost.
"""
