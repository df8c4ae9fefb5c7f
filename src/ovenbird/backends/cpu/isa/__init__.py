"""One class per instruction set supplies the few primitives that differ."""
