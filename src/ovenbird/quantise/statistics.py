"""From the inputs that a matrix meets to the way to round it.

A row's error e costs e H e', where H sums x' x over the inputs. With H = U D U' and U unit upper triangular, that is
the sum of D[k] (e U)[k]**2, whose k-th term has only the errors up to column k. So each column in turn is rounded
towards the value that cancels the earlier ones. This is GPTQ, in the form that QuIP calls LDLQ.

The inputs are those of the model as it is quantised so far, and have *drifted* from the original's. The part of the
drift that is a linear function of the input is taken out by a change to the matrix, before it is rounded.
"""

import numpy as np

from ovenbird.quantise.rounding import Guide

_MOST_ENERGY = 64  # that a token counts with, in times the median's
_OWN_DAMPING = 0.01  # as a share of a column's own moment
_LEAST_DAMPING = 0.02  # however long the text, others are unlike it
_SMALLEST_SPLIT = 96


def token_weights(*values: np.ndarray) -> np.ndarray:
    """A factor for each row that keeps the few huge ones, such as a sequence's first, from outweighing all others."""
    weights = np.ones(len(values[0]), np.float32)
    for rows in values:
        energy = np.einsum("ij,ij->i", rows, rows)
        limit = _MOST_ENERGY * np.median(energy)
        np.minimum(weights, np.divide(limit, energy, out=np.ones_like(energy), where=energy > limit), out=weights)
    return np.sqrt(weights)[:, None]


class Statistics:
    """The sums over a text that rounding needs, for the matrices that share one input."""

    def __init__(self, width: int) -> None:
        self._tokens = 0
        self._moments = np.zeros((width, width), np.float32)
        self._drifts: dict[bool, np.ndarray] = {}

    def add(self, x: np.ndarray) -> None:
        self._tokens += len(x)
        self._moments += x.T @ x

    def add_drift(self, x: np.ndarray, drift: np.ndarray, second_half: bool) -> None:
        """`drift` has a row for each of `x`: what the original has there, less what the quantised model has."""
        self._drifts[second_half] = drift.T @ x + self._drifts.get(second_half, 0)

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(sums).all() for sums in (self._moments, *self._drifts.values()))

    def guide(self, group: int) -> Guide:
        """For a type with so many columns in a group. The largest inputs go first, when most others can still help."""
        sizes = self._moments.diagonal().reshape(-1, group)
        groups = np.argsort(-sizes.sum(axis=1), kind="stable")
        order = (groups[:, None] * group + np.argsort(-sizes[groups], axis=1, kind="stable")).ravel()
        upper = self._factors(order[::-1])[0][::-1, ::-1]
        roots = upper.diagonal().copy()
        upper /= roots
        shares = np.ascontiguousarray(upper.reshape(len(order), -1, group).transpose(1, 0, 2))
        return Guide(order.astype(np.int32), np.square(roots), shares)

    def correction(self) -> np.ndarray | None:
        """The matrix that predicts the drift from the input, by ridge regression.

        It is trusted as far as the text's two halves agree on it, so a short text cannot teach it noise.
        """
        if len(self._drifts) < 2:
            return None
        inverse = self._factors(np.arange(len(self._moments)))[1]
        first, second = (sums @ inverse.T for sums in self._drifts.values())
        both = first + second
        agreement = 4 * np.vdot(first, second) / (np.vdot(both, both) or 1)
        return np.float32(agreement / self._unit()) * both @ inverse if agreement > 0 else None

    def _unit(self) -> float:
        """A usual entry of the diagonal."""
        sizes = self._moments.diagonal()
        return float(np.median(sizes[sizes > 0])) if sizes.any() else 1.0

    def _factors(self, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The Cholesky factor of the damped moments, in this order and in units, and its inverse.

        The fewer the tokens for each column, the more of the moments is chance, and the more they are damped: by
        adding to the diagonal a blend of each column's own moment and the usual one.
        """
        moments = self._moments[np.ix_(order, order)]
        moments /= self._unit()
        sizes = moments.diagonal()
        damping = _LEAST_DAMPING + 2 * len(order) / max(self._tokens, 1)
        np.fill_diagonal(moments, sizes + _OWN_DAMPING * sizes + damping * (sizes + 3) / 4)
        inverse = np.zeros_like(moments)
        _factorise(moments, inverse)
        return moments, inverse


def _factorise(matrix: np.ndarray, inverse: np.ndarray) -> None:
    """Turn a matrix into its lower Cholesky factor, and fill in that factor's inverse.

    NumPy's own works on copies in float64, and has no triangular solver. By halves, nearly all the work is products.
    """
    if len(matrix) <= _SMALLEST_SPLIT:
        matrix[:] = np.linalg.cholesky(matrix)
        inverse[:] = np.linalg.inv(matrix)
        return
    top = slice(len(matrix) // 2)
    bottom = slice(top.stop, None)
    _factorise(matrix[top, top], inverse[top, top])
    corner = matrix[bottom, top] @ inverse[top, top].T
    matrix[bottom, top] = corner
    matrix[top, bottom] = 0
    matrix[bottom, bottom] -= corner @ corner.T
    _factorise(matrix[bottom, bottom], inverse[bottom, bottom])
    inverse[bottom, top] = -inverse[bottom, bottom] @ corner @ inverse[top, top]
