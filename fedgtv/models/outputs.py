"""What the clients of a node predict for rows of their own."""

import numpy as np

from fedgtv.arrays import Array
from fedgtv.data.rows import Rows
from fedgtv.models.base import Learner, Losses


def outputs_on(learner: Learner, losses: Losses, W: Array, rows: Rows) -> Array:
    """Values (rows,) or class scores (rows, classes). There must be at least one row."""
    if hasattr(losses, "outputs"):  # all clients at once
        return losses.outputs(W, rows)
    exported = losses.export(W)
    return np.concatenate(
        [
            learner.outputs(
                W[client], losses.private[client], exported[client] if exported else None, rows.of(client)[0]
            )
            for client in np.flatnonzero(rows.counts).tolist()
        ]
    )
