"""Find where an error comes from: pair layers, measure each one's effect, and delta debugging."""
