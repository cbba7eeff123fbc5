"""A Gaussian kernel whose width, and number of clusters, come from the gaps in its spectrum."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from sklearn.cluster import kmeans_plusplus
from sklearn.metrics import pairwise_distances_argmin
from sklearn.metrics.pairwise import euclidean_distances

from fedgtv.clustering.affinity import LandmarkKernel

LANDMARKS = 400
LLOYD_STEPS = 2
NARROWEST = 0.03  # of the distance between far points: finer structure is variation within a cluster
CLEAR_GAP = 0.5
NEARLY_AS_CLEAR = 0.1


@dataclass(frozen=True)
class Level:
    width: float
    gaps: np.ndarray  # gaps[k - 1] is eigenvalue k minus eigenvalue k + 1


class KernelFamily:
    """exp(-distance^2 / width^2) on (n, d) points, for widths a factor sqrt(2) apart.

    Past `n_landmarks` points, each point is stood in for by its nearest landmark.
    """

    def __init__(
        self, points: np.ndarray, narrowest: float, n_landmarks: int, rng: np.random.Generator
    ) -> None:
        self.n = len(points)
        self.nearest = np.arange(self.n)
        if self.n > n_landmarks:
            points, self.nearest = _landmarks(points, n_landmarks, rng)
        self.masses = np.bincount(self.nearest)
        self.squares = euclidean_distances(points, squared=True)
        if len(points) > 1:
            # Noise in many dimensions adds nearly the same amount to every distance.
            shared = self.squares[~np.eye(len(points), dtype=bool)].min()
            self.squares = np.maximum(self.squares - shared * (1 - 1 / np.log2(len(points))), 0)
        pair_masses = np.outer(self.masses, self.masses).ravel()
        self.median, far = np.sqrt(
            np.quantile(self.squares.ravel(), [0.5, 0.9], weights=pair_masses, method="inverted_cdf")
        )
        self.widest = float(np.sqrt(self.squares.max())) or 1.0
        self.narrowest = max(narrowest, NARROWEST * far, 1e-4 * self.widest)

    @cached_property
    def levels(self) -> list[Level]:
        """From wide to narrow."""
        steps = max(0, int(2 * np.log2(self.widest / self.narrowest)))
        return [Level(width, self._gaps(width)) for width in self.widest * 0.5 ** (np.arange(steps + 1) / 2)]

    def _gaps(self, width: float) -> np.ndarray:
        kernel = self._kernel(width)
        scale = np.sqrt(self.masses / (kernel @ self.masses))
        return -np.diff(np.linalg.eigvalsh(scale[:, None] * kernel * scale)[::-1], append=0)

    def _kernel(self, width: float) -> np.ndarray:
        # The floor keeps the graph connected, and slow subnormal numbers out.
        return np.exp(-np.minimum(self.squares / width**2, 30))

    def count_clusters(self) -> int:
        """The finest k whose gap is nearly the clearest of all, or 1 where no gap is clear."""
        gaps = np.max([level.gaps for level in self.levels], axis=0)[1 : self.n // 2]
        # A few points fall into clumps by chance, so they need a clearer gap.
        chance = (1 - CLEAR_GAP) * min(0.999, 10 / self.n)
        clear = np.flatnonzero(gaps >= max(CLEAR_GAP + chance, gaps.max(initial=0) - NEARLY_AS_CLEAR))
        return int(clear[-1]) + 2 if len(clear) else 1

    def affinity(self, k: int) -> np.ndarray | LandmarkKernel:
        """The kernel with the clearest gap after k eigenvalues, or else the one at the median distance."""
        gaps = [level.gaps[k - 1 : k].sum() for level in self.levels]
        width = (
            self.levels[np.argmax(gaps)].width if max(gaps) >= CLEAR_GAP else max(self.median, self.narrowest)
        )
        if len(self.masses) == self.n:
            return self._kernel(width)[np.ix_(self.nearest, self.nearest)]
        return LandmarkKernel(_membership(self.nearest), self._kernel(width))


def _membership(nearest: np.ndarray) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(nearest)), (np.arange(len(nearest)), nearest)))


def _landmarks(points: np.ndarray, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Centres of small cells, and each point's cell. Seeding by distance finds even a tiny cluster."""
    centers, _ = kmeans_plusplus(points, count, n_local_trials=1, random_state=rng.integers(2**31))
    for _ in range(LLOYD_STEPS):
        nearest = np.unique(pairwise_distances_argmin(points, centers), return_inverse=True)[1]
        centers = _membership(nearest).T @ points / np.bincount(nearest)[:, None]
    return centers, nearest
