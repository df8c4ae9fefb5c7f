"""A fuzzer's input is a few bytes that choose a seed and the edits to it, so none is wasted on weights."""

import io
import math

EDGES = (0, 1, 2, 3, 7, 31, 32, 33, 64, 127, 128, 255, 256, 288, 1000, 1 << 16, 1 << 20, 1 << 24, 2**31 - 1, 2**32 - 1)
FLOATS = (0.0, 1e-45, 1e-30, 1e-6, 0.5, 1.0, 1.5, -1.0, 1e6, 1e30, 3e38, math.inf, math.nan)


class Choices:
    """Once the bytes run out, every choice is the first."""

    def __init__(self, data):
        self._data = io.BytesIO(data)

    @property
    def used(self):
        return self._data.getvalue()[: self._data.tell()]

    def below(self, limit):
        return int.from_bytes(self._data.read(math.ceil((limit - 1).bit_length() / 8)), "little") % limit

    def pick(self, options):
        return options[self.below(len(options))]

    def times(self, most):
        """A range of 1 to `most`."""
        return range(1 + self.below(most))

    def raw(self, most):
        return self._data.read(1 + self.below(most))

    def patched(self, content, places):
        """`content` with a change at one of `places`: a nudged byte, an extreme number, any bytes, or its end."""
        place = int(self.pick(places))
        match self.below(16):
            case 0:
                return content[:place]
            case 1 | 2 | 3 | 4 | 5 | 6:
                patch = bytes(
                    (byte + self.pick((1, -1, 2, -2, 4, -4, 128))) % 256 for byte in content[place : place + 1]
                )
            case 7 | 8 | 9 | 10 | 11:
                patch = self.pick(EDGES).to_bytes(4, "little")[: self.pick((4, 1))]
            case _:
                patch = self.raw(4)
        return content[:place] + patch + content[place + len(patch) :]
