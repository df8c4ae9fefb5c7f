"""Races against other engines. Run `python -m benchmarks --help`."""
