"""A bound on a cluster's deviation that falls with alpha as fast as the deviation does.

It holds for convex losses at any parameters, minimiser or not. docs/certificates.md has the proof.
"""

import math

from scipy import sparse

from fedgtv.arrays import Array
from fedgtv.evaluation.theory.connectivity import inverse_form

ROUNDING = 1e-9  # with two clients and a large alpha, the bound meets the deviation


def gradient_bound(
    inner: sparse.csr_array, leaving: Array, alpha: float, lambda2: float, spread: Array, changes: Array
) -> float:
    """`inner` is the cluster's graph, and `leaving` each member's weight of edges that leave it.

    With m the members' mean, `spread` holds w_i - m, and `changes` grad L_i(m) - grad L_i(w_i).
    """
    pulls = (inner.sum(axis=1) + leaving)[:, None] * spread - inner @ spread
    forces = changes / (2 * alpha) - pulls
    shared = forces.mean(axis=0)
    norm = math.sqrt(inverse_form(inner, forces - shared, lambda2))
    # The spread sums to zero but for rounding, which at a huge alpha is all there is of it.
    drift = abs(float(shared @ spread.sum(axis=0)))
    variation = (norm + math.sqrt(norm**2 + 4 * drift)) ** 2 / 4
    return variation / lambda2 * (1 + ROUNDING)
