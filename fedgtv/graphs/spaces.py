"""Points with a distance, and the two searches that sparsifiers need."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from fedgtv.arrays import Array
from fedgtv.graphs.matrices import MOST_MEAN_DEGREE, refuse_dense
from fedgtv.graphs.neighbours import is_exact, nearest

EARTH_RADIUS = 6371.0088  # the mean radius, in kilometres
PROBES, TARGETS = 300, 4000  # the sample of pairs that predicts a radius graph's size


@dataclass(frozen=True)
class Space:
    """(n, dimensions) points under the Euclidean distance."""

    points: Array
    seed: int

    def nearest(self, k: int) -> tuple[Array, Array]:
        """Positions and distances of the k nearest, or of all the others where those are fewer."""
        n = len(self.points)
        k = max(1, min(k, n - 1))
        refuse_dense(n, n * k / 2, "choose a smaller k")
        return nearest(self.points, k, self.seed)

    def within(self, radius: float) -> tuple[Array, Array]:
        """The two ends of the pairs at most `radius` apart, give or take rounding."""
        points, n = self.points, len(self.points)
        if n < 2:
            return np.empty(0, int), np.empty(0, int)
        generator = np.random.default_rng(self.seed)
        probes, targets = (generator.permutation(n)[:size] for size in (PROBES, TARGETS))
        radius += 1e-9 * radius + 1e-11 * np.median(np.linalg.norm(points[probes], axis=1))
        close = (cdist(points[probes], points[targets]) <= radius) & (probes[:, None] != targets)
        degrees = close.mean(axis=1) * n
        refuse_dense(n, n * min(degrees.mean(), n - 1) / 2, "choose a smaller radius, or the k nearest")
        if is_exact(points):
            first, second = KDTree(points).query_pairs(radius, output_type="ndarray").T
            return first, second
        indices, distances = nearest(points, min(2 * int(degrees.max()) + 16, MOST_MEAN_DEGREE), self.seed)
        first, column = np.nonzero(distances <= radius)
        return first, indices[first, column]


class Globe(Space):
    """Unit vectors under the great-circle distance in kilometres, which orders pairs as the chord does."""

    def nearest(self, k: int) -> tuple[Array, Array]:
        indices, chords = super().nearest(k)
        return indices, 2 * EARTH_RADIUS * np.arcsin(np.minimum(chords / 2, 1))

    def within(self, radius: float) -> tuple[Array, Array]:
        return super().within(2 * math.sin(min(radius / EARTH_RADIUS, math.pi) / 2))
