"""The process's one pool of threads, and the native code with which they share a plan."""
