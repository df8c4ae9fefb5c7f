"""The two ways in which vocabularies spell bytes."""

import re

SPACE_MARK = "\u2581"
BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE keeps the visible Latin-1 characters and moves the other bytes, in order, to U+0100 and on.
_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_VISIBLE = {byte: 0x100 + order for order, byte in enumerate(_INVISIBLE)}
_BYTE_OF = {chr(_TO_VISIBLE.get(byte, byte)): bytes([byte]) for byte in range(256)}


def spell_bytes(data: bytes) -> str:
    return data.decode("latin-1").translate(_TO_VISIBLE)


def read_bytes(spelling: str) -> bytes:
    """The inverse of `spell_bytes`. A character outside its alphabet stands for itself."""
    return b"".join([_BYTE_OF.get(character) or character.encode() for character in spelling])


def byte_token(byte: int) -> str:
    return f"<0x{byte:02X}>"
