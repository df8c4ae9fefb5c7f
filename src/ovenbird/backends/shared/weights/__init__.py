"""How each type of weight is read from its file. Both backends generate their kernels from these descriptions."""
