"""The kernels. Each is a frozen value that holds its shapes and emits its own code."""
