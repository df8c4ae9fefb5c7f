"""Media as input. An encoder lays a medium out as spans of a prompt, and computes the features that fill them."""
