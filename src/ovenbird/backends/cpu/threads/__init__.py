"""The process's one pool of threads: `stealing` shares a plan among them, and `turns` shares them among plans."""
