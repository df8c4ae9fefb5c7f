"""The files of MediaPipe and LiteRT-LM: `.litertlm`, `.task` and weights-only `.bin`. They need the `litert` extra."""
