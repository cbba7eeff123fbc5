"""scikit-learn's handwritten digits, turned differently in each cluster."""

from dataclasses import replace

from fedgtv.data import FederatedData, Rows
from fedgtv.datasets.partitioning import partition
from fedgtv.datasets.population import ClusterSizes

BRIGHTEST_PIXEL = 16


def rotated_digits(
    n_clients: int = 40,
    n_rotations: int = 4,
    n_rows: int = 24,
    *,
    n_test: int = 50,
    dirichlet: float | None = None,
    classes_per_client: int | None = None,
    label_skew: float = 0.0,
    size_skew: float = 0.0,
    cluster_sizes: ClusterSizes = "equal",
    n_groups: int = 2,
    seed: int = 0,
) -> FederatedData:
    """The 1,797 digits as 64 features in [0, 1], dealt to clients.

    Parameters
    ----------
    n_clients, n_rotations, n_rows : int
        These and the keywords are those of `partition`.

    Returns
    -------
    FederatedData
        With `true_clusters` where there are several rotations.
    """
    from sklearn.datasets import load_digits  # slow to import, and the other datasets do without

    digits = load_digits()
    data = partition(
        digits.images / BRIGHTEST_PIXEL,
        digits.target,
        n_clients,
        n_rows=n_rows,
        n_test=n_test,
        n_rotations=n_rotations,
        dirichlet=dirichlet,
        classes_per_client=classes_per_client,
        label_skew=label_skew,
        size_skew=size_skew,
        cluster_sizes=cluster_sizes,
        n_groups=n_groups,
        seed=seed,
    )
    return replace(data, train=_flat(data.train), test=data.test and _flat(data.test), task="classification")


def _flat(rows: Rows) -> Rows:
    return replace(rows, X=rows.X.reshape(len(rows.X), -1))
