"""The language of the kernels: Python whose operators write a WGSL shader."""
