"""One short file per architecture, over shared layers."""
