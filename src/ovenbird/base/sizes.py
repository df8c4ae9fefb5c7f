"""Sizes as people type and read them."""

import re


def parse_size(text: str) -> int:
    """Bytes, from a size such as 8G, 1.5GiB or 500MB. Every unit is a power of 1,024."""
    size = re.fullmatch(r"(\d{1,16}(?:\.\d+)?) *(?:([kmgt])i?)?b?", text.strip().lower())
    if not size or not float(size[1]):
        raise ValueError(f"{text!r:.80} is not a size such as 512M or 2G")
    return int(float(size[1]) * 1024 ** " kmgt".index(size[2] or " "))


def readable_size(size: float) -> str:
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >= 1 << power:
            return f"{size / (1 << power):.1f} {unit}"
    return f"{size:.0f} B"
