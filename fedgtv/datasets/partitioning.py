"""Split a central dataset among clients, with the kinds of heterogeneity that papers use."""

from typing import Any

import numpy as np
from scipy import ndimage

from fedgtv.arrays import Array
from fedgtv.data import FederatedData, Rows
from fedgtv.data.limits import check_cells
from fedgtv.data.stacking import as_features, as_targets, first_not_finite
from fedgtv.datasets.population import (
    ClusterSizes,
    check_counts,
    check_strengths,
    draw_counts,
    draw_memberships,
)
from fedgtv.errors import InputError


def partition(
    X: Any,
    y: Any,
    n_clients: int,
    *,
    n_rows: int | None = None,
    n_test: int = 0,
    n_rotations: int = 1,
    n_label_shifts: int = 1,
    label_skew: float = 0.0,
    size_skew: float = 0.0,
    cluster_sizes: ClusterSizes = "equal",
    n_groups: int = 0,
    seed: int = 0,
) -> FederatedData:
    """Deal the rows of X and y to `n_clients` clients. The options combine freely.

    n_rows: training rows per client on average; by default all but the test rows. No row is dealt twice.
    n_test: test rows per client, from rows that nobody trains on. Clients share them if too few are left.
    n_rotations: clusters that see images turned by multiples of 360 / n_rotations degrees. X is
        (rows, height, width), with any channels first or last.
    n_label_shifts: clusters whose labels move on by 0, 1, ... classes; each pairs with every rotation.
    label_skew: each client's class shares are drawn from Dirichlet(1 / label_skew); 0 deals rows at random.
    size_skew: the standard deviation of the log of the clients' sizes.
    cluster_sizes: "equal", "1/rank" or a list of weights.
    n_groups: groups, spread equally over every cluster.
    """
    X, y = as_features(X, "X"), as_targets(y, "y")
    if X.ndim == 0 or len(X) != len(y):
        raise InputError(f"X has shape {X.shape}, but y has {len(y):,} rows")
    if first_not_finite(X) is not None or first_not_finite(y) is not None:
        raise InputError("X or y has a NaN or infinite value")
    X = X[:, None] if X.ndim == 1 else X
    check_counts(1, n_clients=n_clients, n_rotations=n_rotations, n_label_shifts=n_label_shifts)
    check_counts(0, n_test=n_test, n_groups=n_groups, seed=seed)
    check_strengths(label_skew=label_skew, size_skew=size_skew)
    total = _training_total(len(y), n_clients, n_rows, n_test)
    check_cells(total + n_clients * n_test, X[0].size, "the data")
    by_class = label_skew > 0 or n_label_shifts > 1
    if by_class and y.dtype.kind == "f" and np.any(y != np.round(y)):
        raise InputError("label_skew and n_label_shifts need class labels, but y has fractions")
    classes, labels = np.unique(y, return_inverse=True)
    if n_label_shifts > len(classes):
        raise InputError(
            f"{len(classes)} classes allow at most {len(classes)} label shifts, not {n_label_shifts}"
        )

    members, sizes, tastes, dealer = np.random.default_rng(seed).spawn(4)
    n_clusters = n_rotations * n_label_shifts
    clusters, groups = draw_memberships(members, n_clients, n_clusters, cluster_sizes, n_groups)
    counts = draw_counts(sizes, n_clients, total, size_skew)
    shares = tastes.dirichlet(np.full(len(classes), 1 / label_skew), n_clients) if label_skew else None

    def rows_at(dealt: Array, counts: Array) -> Rows:
        shift, turn = np.divmod(np.repeat(clusters, counts), n_rotations)
        features = X[dealt]
        for step in range(1, n_rotations):
            features[turn == step] = _rotate(features[turn == step], 360 * step / n_rotations)
        return Rows(features, classes[(labels[dealt] + shift) % len(classes)], counts)

    order = dealer.permutation(len(y))
    if shares is None:
        train, spare = order[:total], order[total:]
    else:
        # The test pool is set aside first, so that training cannot use up a class.
        pool, spare = np.split(order, [len(y) - min(n_clients * n_test, len(y) - total)])
        train = _deal_by_class(dealer, pool, labels, shares, counts, shared=False)
    test_counts = np.full(n_clients, n_test)
    test = None
    if n_test and shares is None:
        test = rows_at(np.resize(spare, n_clients * n_test), test_counts)
    elif n_test and shares is not None:
        test = rows_at(_deal_by_class(dealer, spare, labels, shares, test_counts, shared=True), test_counts)
    return FederatedData(
        list(range(n_clients)),
        rows_at(train, counts),
        test,
        groups=groups,
        true_clusters=clusters if n_clusters > 1 else None,
        task="classification" if by_class else None,
    )


def _training_total(available: int, n_clients: int, n_rows: int | None, n_test: int) -> int:
    if n_rows is None:
        total, needed = available - n_clients * n_test, n_clients * (1 + n_test)
    else:
        check_counts(1, n_rows=n_rows)
        total, needed = n_clients * n_rows, n_clients * n_rows + n_test
    if needed > available:
        raise InputError(
            f"{n_clients:,} clients need {needed:,} rows, but the dataset has {available:,}; "
            "lower n_clients, n_rows or n_test"
        )
    return total


def _deal_by_class(
    rng: np.random.Generator, pool: Array, labels: Array, shares: Array, counts: Array, *, shared: bool
) -> Array:
    """Rows of `pool`, client after client, with classes drawn from each client's `shares` while they last.

    With `shared`, each client draws from the whole pool, and takes up where the last one stopped.
    """
    pool = pool[np.argsort(labels[pool], kind="stable")]
    stock = np.bincount(labels[pool], minlength=shares.shape[1])
    starts, used = np.cumsum(stock) - stock, np.zeros_like(stock)
    dealt = {}
    for client in rng.permutation(len(counts)):  # the last clients get what is left, so nobody is always last
        left = stock if shared else stock - used
        taken = np.zeros_like(stock)
        while (short := counts[client] - taken.sum()) > 0:
            weights = (shares[client] + 1e-12) * (taken < left)
            taken = np.minimum(taken + rng.multinomial(short, weights / weights.sum()), left)
        classes = np.repeat(np.arange(len(stock)), taken)
        within = np.arange(len(classes)) - (np.cumsum(taken) - taken)[classes]
        dealt[client] = rng.permutation(pool[starts[classes] + (used[classes] + within) % stock[classes]])
        used += taken
    return np.concatenate([dealt[client] for client in range(len(counts))])


def _rotate(images: Array, degrees: float) -> Array:
    """Turn images counter-clockwise: exactly for quarter turns, else by linear interpolation."""
    if images.ndim not in (3, 4):
        raise InputError(f"n_rotations needs images, but rows have shape {images.shape[1:]}; reshape X")
    channels_first = images.ndim == 4 and images.shape[1] <= images.shape[3]
    axes = (2, 3) if channels_first else (1, 2)
    if degrees % 180 == 0 or (degrees % 90 == 0 and images.shape[axes[0]] == images.shape[axes[1]]):
        return np.rot90(images, int(degrees // 90), axes)
    return ndimage.rotate(images, degrees, axes, reshape=False, order=1, mode="grid-constant")
