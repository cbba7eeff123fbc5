"""o-FSC (Kleindessner et al. 2019): a basis of the fair vectors, then a dense eigendecomposition."""

import numpy as np
from scipy import linalg

from fedgtv.clustering.limits import require_memory
from fedgtv.clustering.problem import FairProblem, Settings, Solution

BYTES_PER_ENTRY = 48  # six n x n matrices


def solve(problem: FairProblem, k: int, settings: Settings) -> Solution:
    require_memory(
        BYTES_PER_ENTRY * problem.n**2, f"the dense solver on {problem.n:,} nodes", "use the solver 'block'"
    )
    fair = np.linalg.qr(problem.Q, mode="complete").Q[:, problem.Q.shape[1] :]
    # LAPACK's drivers for a subset of the spectrum can fail on repeated eigenvalues.
    _, vectors = linalg.eigh(fair.T @ problem.multiply(fair), driver="evd", overwrite_a=True)
    return Solution(fair @ vectors[:, ::-1][:, :k], converged=True)
