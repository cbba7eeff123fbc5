"""The curvature of a group of clients that move as one."""

import numpy as np

from fedgtv.arrays import Array

FLAT = 1e-14  # with all columns scaled alike, an eigenvalue below this share of the largest is rounding


class PooledCurvature:
    """Summed Hessians F kron I, given as (groups, width, width) or as diagonals (groups, width).

    `inverse` leaves out the flat directions, in which the losses do not change. `filler` is a matrix on just
    those directions: added to F, it keeps a solution out of them, as the minimum-norm fit requires.
    """

    def __init__(self, sums: Array) -> None:
        self.sums = sums
        if sums.ndim == 2:
            self.inverse = 1 / np.where(sums > 0, sums, np.inf)
            self.filler = self._hidden = np.zeros(sums.shape)
            return
        diagonal = np.einsum("gii->gi", sums)
        largest = diagonal.max(axis=1, keepdims=True)
        diagonal = np.where(diagonal > 0, diagonal, np.where(largest > 0, largest, 1.0))
        scales = 1 / np.sqrt(diagonal)
        values, vectors = np.linalg.eigh(sums * scales[:, :, None] * scales[:, None, :])
        cutoff = FLAT * np.maximum(values[:, -1:], 1)
        flat, vectors = values < cutoff, vectors * scales[:, :, None]
        self.inverse = _spectral(vectors, ~flat / np.maximum(values, cutoff))
        self._hidden = _spectral(vectors, flat / cutoff)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        self.filler = _spectral(vectors, flat * np.einsum("gi,gik->gk", diagonal, vectors**2))

    def compliance(self) -> Array:
        """(groups,): 1 over the least curvature that is not flat."""
        return self.inverse.max(axis=1) if self.sums.ndim == 2 else np.linalg.eigvalsh(self.inverse)[:, -1]

    def decrement(self, gradients: Array) -> float:
        """Twice what Newton's step would gain if each group moved as one, from its summed gradient."""
        return float(np.vdot(gradients, times(self.inverse, gradients)))

    def hidden_decrement(self, gradients: Array) -> float:
        """At least this much more lies in directions that are too flat to be resolved."""
        return float(np.vdot(gradients, times(self._hidden, gradients)))


def times(factors: Array, V: Array) -> Array:
    """(F_g kron I) v_g for each group g, where `factors` holds matrices or diagonals."""
    blocks = V.reshape(len(V), factors.shape[1], V.shape[1] // factors.shape[1])
    return (factors[:, :, None] * blocks if factors.ndim == 2 else factors @ blocks).reshape(V.shape)


def squared_lengths(V: Array, factor: Array) -> float:
    """The sum of v'(F kron I) v over the rows of V, for one matrix or diagonal F."""
    rows = (
        V.reshape(len(V), len(factor), V.shape[1] // len(factor)).transpose(0, 2, 1).reshape(-1, len(factor))
    )
    return max(float(np.einsum("ij,ij->", rows, rows * factor if factor.ndim == 1 else rows @ factor)), 0.0)


def _spectral(vectors: Array, values: Array) -> Array:
    return (vectors * values[:, None, :]) @ vectors.transpose(0, 2, 1)
