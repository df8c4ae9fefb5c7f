"""Pictures as input: `sight` puts them in a prompt, `encoder` runs the tower, and `inputs` feeds the model."""
