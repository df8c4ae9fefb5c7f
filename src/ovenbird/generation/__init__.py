"""The jobs that the runtime runs: writing replies and embedding texts."""
