"""How `cache_type="q8_0"` rounds keys and values: to int8, with a float16 scale for every 32 values of a head.

A scale has four significant bits, so that an int8 times it is exactly a float16, and saving a session loses nothing.
"""

from collections.abc import Callable

import numpy as np

from ovenbird.backends.shared.language import F32, I32, Value

SCALE_GROUP = 32
MAX_SCALE = 480.0
_SMALLEST_SCALE = 2.0**-14
_SCALE_STEP = 1 << 20  # in a float32's bits


def scale_for(largest: Value, maximum: Callable[[Value, float], Value]) -> Value:
    """In a kernel: the scale of a group with this largest magnitude. `maximum` is that of the kernel's language."""
    needed = maximum(largest / 127.0, _SMALLEST_SCALE)
    return (needed.view(I32) + (_SCALE_STEP - 1) & -_SCALE_STEP).view(F32)


def quantise_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """On the host: the integers and the scales. Rows that a kernel has rounded keep their values."""
    size = rows.shape[-1]
    limit = 127 * MAX_SCALE
    padded = np.pad(
        np.nan_to_num(rows.astype(np.float32)).clip(-limit, limit), [(0, 0), (0, 0), (0, -size % SCALE_GROUP)]
    )
    groups = padded.reshape(*rows.shape[:2], -1, SCALE_GROUP)
    needed = np.maximum(np.abs(groups).max(-1, keepdims=True) / 127, _SMALLEST_SCALE)
    bits = needed.view(np.int32) + (_SCALE_STEP - 1) & -_SCALE_STEP
    # Rounding may have shrunk a group's largest value enough for it to fit the scale below its own.
    above = (bits + _SCALE_STEP).view(np.float32)
    scales = np.where((groups % above == 0).all(-1, keepdims=True), above, bits.view(np.float32))
    return np.rint(groups / scales).reshape(padded.shape)[..., :size], scales[..., 0]
