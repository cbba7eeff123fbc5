"""Comparing two fits by their validation losses, summed by client."""

import numpy as np

from fedgtv.arrays import Array

DOUBTFUL = 1.0  # standard errors
DECISIVE = 3.0


def paired_z_score(ours: Array, theirs: Array) -> float:
    """By how many standard errors of the paired differences our loss is lower."""
    differences = theirs - ours
    error = np.sqrt(len(differences)) * differences.std()
    # The floor keeps differences that are only rounding from looking certain.
    return float(differences.sum() / max(error, 1e-5 * abs(ours.sum()), 1e-300))


def gain(ours: Array, theirs: Array) -> float:
    """The share of their loss that we save."""
    return float(1 - ours.sum() / theirs.sum()) if theirs.sum() > 0 else 0.0
