"""A Gaussian kernel whose width, and number of clusters, come from the gaps in its spectrum."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.cluster.hierarchy import cut_tree, linkage
from sklearn.cluster import kmeans_plusplus
from sklearn.metrics import pairwise_distances_argmin
from sklearn.metrics.pairwise import euclidean_distances

from fedgtv.clustering.affinity import LandmarkKernel

LANDMARKS = 400
LLOYD_STEPS = 2
NARROWEST = 0.03  # of the distance between far points: finer structure is variation within a cluster
CLEAR_GAP = 0.5
NEARLY_AS_CLEAR = 0.1
FAINT_GAP = 0.1
FEW = 5  # points: smaller clumps beside a single cluster are its outliers
WIDE_MARGIN = 3  # standard deviations from the boundary; halves of a Gaussian have 1.3, of a uniform 1.7
MOST_CLUSTERS = 100  # far fewer than the landmarks, which at a narrow width each look like a cluster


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
        self.points, self.n = points, len(points)
        self.nearest = np.arange(self.n)
        if self.n > n_landmarks:
            points, self.nearest = _landmarks(points, n_landmarks, rng)
        self.landmarks, self.masses = points, np.bincount(self.nearest)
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
        """The finest k whose gap is nearly the clearest of all, or 1 where there are no clusters.

        Noise in many dimensions blurs every gap, so a faint one counts too if its clusters lie well apart.
        """
        gaps = np.max([level.gaps for level in self.levels], axis=0)[1 : min(self.n // 2, MOST_CLUSTERS)]
        # A few points fall into clumps by chance, so they need a clearer gap.
        chance = (1 - CLEAR_GAP) * min(0.999, 10 / self.n)
        clear = np.flatnonzero(gaps >= max(CLEAR_GAP + chance, gaps.max(initial=0) - NEARLY_AS_CLEAR))
        if len(clear):
            k = int(clear[-1]) + 2
            only_outliers = np.sort(np.bincount(self._linked(k)))[-2] < min(FEW, self.n / 10)
            return 1 if only_outliers else k
        faint = np.flatnonzero(gaps >= FAINT_GAP) + 2
        return next((int(k) for k in faint[::-1] if self._lie_apart(k)), 1)

    def _lie_apart(self, k: int) -> bool:
        """Whether, of k clusters, any two leave a wide margin between their members."""
        labels = self._linked(k)
        sizes, members = np.bincount(labels), _membership(labels).T
        if sizes.min() < 2:
            return False
        squares = euclidean_distances(self.points, members @ self.points / sizes[:, None], squared=True)
        # Each point is left out of its own centre, or in many dimensions any split would look wide.
        own = squares[np.arange(self.n), labels] * (sizes / (sizes - 1))[labels] ** 2
        margins = squares - own[:, None]
        counts = sizes[:, None] + sizes
        mean, square = ((sums + sums.T) / counts for sums in (members @ margins, members @ margins**2))
        wide = mean > WIDE_MARGIN * (1 + 4 / counts) * np.sqrt(np.maximum(square - mean**2, 0))
        return bool((wide | np.eye(k, dtype=bool)).all())

    def _linked(self, k: int) -> np.ndarray:
        """Quick labels for checking a count, from average linkage."""
        return cut_tree(linkage(self.landmarks, "average"), k).ravel()[self.nearest]

    def affinity(self, k: int) -> np.ndarray | LandmarkKernel:
        """The kernel with the clearest gap after k eigenvalues, or else the one at the median distance."""
        gaps = [level.gaps[k - 1 : k].sum() for level in self.levels]
        width = (
            self.levels[np.argmax(gaps)].width if max(gaps) >= FAINT_GAP else max(self.median, self.narrowest)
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
