"""What the two backends that write their own kernels, cpu and gpu, have in common.

language.py   what their kernel languages share, so that one description can run in both
weights/      one description of each type of weight
buffers.py    tensors as strided windows on memory
fusion.py     which nodes of a graph are computed inside another's kernel
views.py      the ops that need only strides and fused chains
"""
