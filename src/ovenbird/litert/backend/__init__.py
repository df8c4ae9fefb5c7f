"""The graphs inside LiteRT bundles, run by LiteRT."""
