"""One module per race, found by its name. Each has `run(setup)`, which yields results."""
