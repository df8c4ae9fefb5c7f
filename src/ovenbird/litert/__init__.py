"""Google's MediaPipe and LiteRT-LM bundles, from the file to the program. Nothing else depends on this package."""
