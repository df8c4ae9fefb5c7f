"""The functions that make nodes. Each checks its inputs' shapes, so a backend may trust any graph that it is given."""
