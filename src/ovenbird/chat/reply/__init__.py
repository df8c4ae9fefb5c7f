"""Reading a reply while it is being written."""
