"""The compute shaders. Each is a frozen value that holds its buffers, and writes its own WGSL."""
