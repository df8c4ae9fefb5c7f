"""Samples with no header, as sound cards and telephones send them."""

from functools import cache
from typing import Literal

import numpy as np

Encoding = Literal["pcm", "pcmu", "pcma"]  # 16 bits, little-endian; G.711's mu-law; its A-law


class RawDecoder:
    """A decoder of one stream's bytes, which may be split anywhere."""

    def __init__(self, encoding: Encoding = "pcm") -> None:
        self._encoding = encoding
        self._half = b""

    def decode(self, data: bytes) -> np.ndarray:
        """Int16."""
        if self._encoding != "pcm":
            return _g711_table(self._encoding)[np.frombuffer(data, np.uint8)]
        data = self._half + data
        self._half = data[len(data) // 2 * 2 :]
        return np.frombuffer(data, "<i2", len(data) // 2)


@cache
def _g711_table(encoding: Encoding) -> np.ndarray:
    """A byte is a tiny float: a sign, three bits of exponent and four of mantissa, with some of them inverted."""
    codes = np.arange(256)
    bits = codes ^ (0xFF if encoding == "pcmu" else 0x55)
    exponent = bits >> 4 & 7
    mantissa = bits & 15
    if encoding == "pcmu":
        magnitude = ((2 * mantissa + 33 << exponent) - 33) * 4
    else:
        magnitude = np.where(exponent, (2 * mantissa + 33 << exponent) * 4, (2 * mantissa + 1) * 8)
    return np.where(codes & 0x80, magnitude, -magnitude).astype(np.int16)
