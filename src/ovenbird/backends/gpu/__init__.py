"""Any GPU, through WebGPU: kernels that are written in Python, emitted as WGSL and run by `wgpu`."""
