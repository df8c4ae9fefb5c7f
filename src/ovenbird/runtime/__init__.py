"""Pages, sequences, scheduling, sampling and saved state."""
