"""What the two backends that write their own kernels, cpu and gpu, have in common.

- `language`: what their kernel languages share, so that one description can run in both
- `weights`: one description of each type of weight
- `quantised_cache`: how keys and values are rounded to 8 bits
- `buffers`: tensors as strided windows on memory
- `fusion`: which nodes of a graph are computed inside another's kernel
- `views`: the ops that need only strides and fused chains
"""
