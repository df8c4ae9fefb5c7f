"""Running a model's chat template, which is untrusted code."""
