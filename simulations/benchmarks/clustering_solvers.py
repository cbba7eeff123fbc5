"""The embedding solvers against s-FSC: speed, scaling, and how far admm is from the optimum."""

import time
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
from scipy import sparse

from fedgtv.clustering.affinity import as_affinity
from fedgtv.clustering.embedding import Embedding, assess, embed
from fedgtv.clustering.generators import rand_laplace
from fedgtv.clustering.groups import encode_groups
from fedgtv.clustering.problem import FairProblem, Settings, Solution
from fedgtv.clustering.solvers import admm, arpack
from simulations.benchmarks.clustering_cases import (
    Case,
    headline_cases,
    kernel,
    laplace,
    neighbors,
    real_graph,
    sbm,
)
from simulations.tables import print_table

MATCHED_TOL = 1e-4
REPEATS = 3
REPEAT_FOR_SECONDS = 3

Solver = Callable[[FairProblem, int, Settings], Solution]


def s_fsc(problem: FairProblem, k: int, settings: Settings, per_vector: int = 4) -> Solution:
    """One ARPACK call, without the search for missed eigenvalues that the solver 'arpack' adds."""
    vectors = arpack.lowest_pairs(arpack.vector_product(problem), problem.Q, k, settings, per_vector)[1]
    return Solution(vectors, converged=True)


def timed(case: Case, solver: str | Solver, tol: float | None = None) -> tuple[float, Embedding]:
    """From the checked affinity to the embedding. The best of a few runs, unless they are long."""
    affinity, groups = as_affinity(case.weights), encode_groups(case.groups, len(case.groups))
    seconds: list[float] = []
    while len(seconds) < REPEATS and sum(seconds) < REPEAT_FOR_SECONDS:
        settings, start = Settings(np.random.default_rng(0), tol), time.perf_counter()
        if isinstance(solver, str):
            result = embed(affinity, groups, case.k, solver, settings)
            seconds.append(time.perf_counter() - start)
        else:
            problem = FairProblem(affinity, groups)
            solution = solver(problem, case.k, settings)
            seconds.append(time.perf_counter() - start)
            result = assess(problem, solution, "")
    return min(seconds), result


def gap(result: Embedding, exact: Embedding) -> float:
    return result.cost / exact.cost - 1


def admm_figures(result: Embedding, exact: Embedding) -> dict[str, Any]:
    return {
        "admm cost gap": f"{gap(result, exact):+.2%}",
        "admm fairness residual": result.fairness_residual,
        "admm converged": result.converged,
    }


def best_s_fsc(case: Case) -> tuple[float, Embedding, Solver]:
    """s-FSC with the faster of ARPACK's default subspace, 2k + 1 vectors, and its authors' 4k."""
    solvers = [partial(s_fsc, per_vector=size) for size in (2, 4)]
    return min(((*timed(case, solver), solver) for solver in solvers), key=lambda run: run[0])


def speed(data: Path | None) -> None:
    times: list[dict[str, Any]] = []
    accuracy = []
    for case in headline_cases(data):
        ours, result = timed(case, "auto")
        default, exact, theirs = best_s_fsc(case)
        matched, loose = timed(case, theirs, MATCHED_TOL)
        seconds = {"s-FSC": default, "s-FSC, matched": matched}
        times.append(
            {"graph": case.name, "n": len(case.groups), "k": case.k, "auto, s": ours}
            | {f"{name}, s": value for name, value in seconds.items()}
            | {f"{name} / auto": value / ours for name, value in seconds.items()}
        )
        accuracy.append(
            {
                "graph": case.name,
                "s-FSC cost": exact.cost,
                "auto cost gap": gap(result, exact),
                "auto eigen-residual": result.eigen_residual,
                "auto fairness residual": result.fairness_residual,
                "matched eigen-residual": loose.eigen_residual,
            }
        )
    means = {name: geometric_mean(row[name] for row in times) for name in times[0] if "/" in name}
    print_table([*times, {"graph": "geometric mean", **means}])
    print_table(accuracy)


def surrogate_speed(data: Path | None) -> None:
    rows = []
    for case in headline_cases(data):
        (theirs, exact, _), (seconds, result) = best_s_fsc(case), timed(case, "admm")
        rows.append({"graph": case.name, "admm / s-FSC": seconds / theirs} | admm_figures(result, exact))
    print_table(rows)


def curves(data: Path | None) -> None:
    """The m-SBM against n and against k, then small graphs of other kinds."""
    sizes = [(n, 10) for n in (1000, 2000, 4000, 8000, 16_000)] + [(4000, k) for k in (5, 25, 50)]
    small = (make(1000, k) for make in (sbm, laplace, neighbors, kernel) for k in (2, 5))
    rows = []
    for case in chain((sbm(n, k) for n, k in sizes), small):
        ours, theirs = timed(case, "auto")[0], best_s_fsc(case)[0]
        rows.append(
            {"graph": case.name, "n": len(case.groups), "k": case.k}
            | {"auto, s": ours, "s-FSC, s": theirs, "s-FSC / auto": theirs / ours}
        )
    print_table(rows)


def surrogate_gap(data: Path | None) -> None:
    """admm against the dense solver on awkward graphs, then from several starting penalties."""
    planted, nodes = sbm(1000, 5), np.arange(1000)
    thin, sides = rand_laplace(1000, density=0.02).weights.toarray(), nodes % 2
    cases = [
        planted,
        laplace(1000, 5),
        Case("m-SBM, groups 99 : 1", planted.weights, nodes % 100 == 0, 5),
        Case("m-SBM, a group of 10 in one cluster", planted.weights, nodes < 10, 5),
        Case("m-SBM, groups 900 : 90 : 9 : 1", planted.weights, np.digitize(nodes, [1, 10, 100]), 5),
    ]
    for within in (0.05, 0.0):
        weights = sparse.csr_array(thin * np.where(sides[:, None] == sides, within, 1))
        cases.append(Case(f"two sides, weights within x {within}", weights, nodes % 3, 5))
    if data is not None:
        cases += [real_graph(data, name, 5) for name in ("facebooknet", "german")]
    rows = []
    for case in cases:
        exact = timed(case, "dense")[1]
        rows.append({"graph": case.name, "optimum": exact.cost} | admm_figures(timed(case, "admm")[1], exact))
    print_table(rows)

    rows = []
    for case in [planted] if data is None else [planted, real_graph(data, "lastfm", 10)]:
        exact = timed(case, s_fsc)[1]
        for penalty in (0.0005, 0.005, 0.05, 0.5):
            seconds, result = timed(case, partial(admm.solve, penalty=penalty))
            rows.append(
                {"graph": case.name, "first penalty": penalty, "s": seconds} | admm_figures(result, exact)
            )
    print_table(rows)
