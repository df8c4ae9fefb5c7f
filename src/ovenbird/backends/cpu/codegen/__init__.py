"""A small language for kernels, and the compiler that turns it into machine code."""
