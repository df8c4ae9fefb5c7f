"""Sound as people have it, and the mono samples at 16 kHz that models hear."""

SAMPLE_RATE = 16_000
SAMPLE_RATES = range(1000, 3_072_001)  # that sound may come in
