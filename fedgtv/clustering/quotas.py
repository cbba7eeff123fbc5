"""How many members of each group each cluster gets."""

import numpy as np
from scipy import sparse
from scipy.optimize import LinearConstraint, milp

from fedgtv.errors import RunError

ROUNDING = 1e-9
PRICE_OF_IMBALANCE = 1e3  # for a member beyond the bounds, against 1 for a member moved
PRICE_OF_ABSENCE = 20  # for a group missing from a cluster, which rounding to whole members may allow


def share_bounds(group_sizes: np.ndarray, slack: float) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest share of a cluster that each group may have."""
    shares = group_sizes / group_sizes.sum()
    return (1 - slack) * shares, shares / np.maximum(1 - slack, shares)


def count_bounds(table: np.ndarray, slack: float) -> tuple[np.ndarray, np.ndarray]:
    """The (k, h) bounds on a table with these row and column sums, rounded outwards to whole members."""
    low, high = share_bounds(table.sum(axis=0), slack)
    sizes = table.sum(axis=1, keepdims=True)
    return np.floor(sizes * low + ROUNDING), np.ceil(sizes * high - ROUNDING)


def is_balanced(table: np.ndarray, slack: float) -> bool:
    low, high = count_bounds(table, slack)
    return bool(((low <= table) & (table <= high)).all())


def margins(k: int, h: int) -> tuple[sparse.csr_array, sparse.csr_array]:
    """The matrices that take a flattened (k, h) table to its row sums and to its column sums."""
    return (
        sparse.kron(sparse.eye_array(k), np.ones((1, h)), format="csr"),
        sparse.kron(np.ones((1, k)), sparse.eye_array(h), format="csr"),
    )


def _should_be_present(table: np.ndarray, slack: float) -> np.ndarray:
    """True in the columns of the groups that have a member for each cluster."""
    return np.broadcast_to((table.sum(axis=0) >= len(table)) & (slack < 1), table.shape)


def with_every_group(table: np.ndarray, slack: float) -> np.ndarray:
    """Give each cluster a member of each group that it lacks, so that none is too small to hold them all."""
    table = table.copy()
    for cluster, group in np.argwhere(table < _should_be_present(table, slack)):
        table[table[:, group].argmax(), group] -= 1
        table[cluster, group] += 1
    return table


def with_min_size(table: np.ndarray, min_size: int, pinned: np.ndarray) -> np.ndarray:
    """Fill each small cluster from the largest, as far as `pinned` leaves members free to move."""
    table = table.copy()
    for cluster in np.flatnonzero(table.sum(axis=1) < min_size):
        while (lacking := min_size - table[cluster].sum()) > 0:
            free = np.maximum(table - pinned, 0)
            spare = np.minimum(table.sum(axis=1) - min_size, free.sum(axis=1))
            donor = spare.argmax()
            if spare[donor] <= 0:
                return table
            # Rounding the running total gives whole members in the donor's own proportions.
            running = np.cumsum(free[donor]) * min(lacking, spare[donor]) // free[donor].sum()
            moved = np.diff(running, prepend=0)
            table[donor] -= moved
            table[cluster] += moved
    return table


def nearest_balanced(table: np.ndarray, slack: float, pinned: np.ndarray) -> np.ndarray:
    """The table within the bounds, with the same sums, that moves the fewest members.

    No cell falls below `pinned`; where that rules the bounds out, they are missed by as little as possible.
    Each cell is a sum of segments with rising prices, so this is a network flow, and its optimum is whole.
    """
    present = _should_be_present(table, slack)
    if is_balanced(table, slack) and (table >= present).all():
        return table
    low, high = count_bounds(table, slack)
    ceiling = np.broadcast_to(table.sum(axis=1, keepdims=True), table.shape)
    knots = np.maximum(pinned, np.sort([pinned, present, low, table, high, ceiling], axis=0))
    middles = (knots[:-1] + knots[1:]) / 2
    prices = np.sign(middles - table) - PRICE_OF_ABSENCE * (middles < present)
    prices += len(table) * PRICE_OF_IMBALANCE * np.sign(middles - np.clip(middles, low, high))
    free = table - pinned
    sums = np.concatenate([free.sum(axis=1), free.sum(axis=0)])
    result = milp(
        prices.ravel(),
        constraints=LinearConstraint(
            sparse.hstack([sparse.vstack(margins(*table.shape))] * len(prices)), sums, sums
        ),
        bounds=(0, np.diff(knots, axis=0).ravel()),
    )
    if not result.success:
        raise RunError(f"could not balance the clusters: {result.message}")
    return pinned + np.rint(result.x.reshape(prices.shape).sum(axis=0)).astype(np.intp)
