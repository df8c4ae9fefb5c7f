"""How each type of weight is read from its file and laid out in memory."""
