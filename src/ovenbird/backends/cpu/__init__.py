"""Kernels written in Python and compiled for the host through llvmlite."""
