"""Plain NumPy in float32: the oracle for the other backends."""
