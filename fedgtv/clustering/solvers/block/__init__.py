"""The exact problem through matrix-matrix products, in single precision first.

Where a product is dear (many weights a row), block Lanczos gets there in the fewest. Where it is cheap,
orthogonalising would dominate, so a Chebyshev filter does many products between Rayleigh-Ritz steps.
Either way, convergence is judged on residuals in double precision.
"""

import numpy as np

from fedgtv.clustering.limits import require_memory
from fedgtv.clustering.problem import FairProblem, Settings, Solution
from fedgtv.clustering.solvers import dense
from fedgtv.clustering.solvers.block import chebyshev, lanczos
from fedgtv.clustering.solvers.block.products import LANE, Products, open_products
from fedgtv.clustering.solvers.block.ritz import DEFAULT_TOL, rayleigh_ritz

LANCZOS_FROM = 100  # weights a row
DEFAULT_PASSES = 100
BYTES_PER_BLOCK_ENTRY = 64


def solve(problem: FairProblem, k: int, settings: Settings) -> Solution:
    width = LANE * int(np.ceil((1.15 * k + 7) / LANE))  # spare vectors widen the gap that sets the speed
    require_memory(BYTES_PER_BLOCK_ENTRY * problem.n * width, f"an embedding in {k} dimensions", "use fewer")
    with open_products(problem, settings.device) as products:
        if k == 1:
            return Solution(problem.trivial[:, None], converged=True)
        if 2 * width >= problem.dimension:  # the block would be most of the space
            return dense.solve(problem, k, settings)
        return _iterate(products, k, width, settings)


def _iterate(products: Products, k: int, width: int, settings: Settings) -> Solution:
    problem, rng, tol = products.problem, settings.rng, settings.tol or DEFAULT_TOL
    # The first eigenvector is known, so the search is for k - 1 more, orthogonal to it and to Q.
    excluded = np.column_stack([problem.Q, problem.trivial])
    wanted, ritz, lowest = k - 1, None, -1.0
    if products.weights_per_row < LANCZOS_FROM:
        start = rng.random((problem.n, width)) - 0.5
    else:
        guess = lanczos.search(products, excluded, wanted, width, tol, rng)
        start, lowest = guess.vectors, guess.lowest
        ritz = rayleigh_ritz(products, excluded, start[:, :wanted]) if guess.complete else None
    if ritz is None or ritz.excess(wanted, tol).max() > 1:
        passes = settings.max_iter or DEFAULT_PASSES
        ritz = chebyshev.refine(products, excluded, start, wanted, lowest, tol, passes)
    return Solution(
        np.column_stack([problem.trivial, ritz.vectors[:, :wanted]]),
        converged=bool(ritz.excess(wanted, tol).max() <= 1),
        product=np.column_stack([problem.trivial, ritz.product[:, :wanted]]),
    )
