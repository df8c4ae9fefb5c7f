"""The encoders of pictures and sound that a bundle carries. Each is a `media.encoder.Encoder`."""
