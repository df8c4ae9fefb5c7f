"""The server on a socket: routes, guards and metrics."""
