"""The parts that architectures share. Each takes the reader of the layer that it belongs to."""
