"""Cut-pursuit's side of the network Lasso benchmark. It needs NumPy 1, so it runs in its own environment."""

import sys
import time

import numpy as np
from pycut_pursuit.cp_prox_tv import cp_prox_tv

if __name__ == "__main__":
    source, weight, repeats, result = sys.argv[1:]
    problem, timings = np.load(source), []
    graph = problem["indptr"].astype("uint32"), problem["indices"].astype("uint32")
    observed = np.asfortranarray(problem["observed"].T)
    for _ in range(int(repeats)):
        began = time.perf_counter()
        labels, values = cp_prox_tv(observed, *graph, edge_weights=float(weight), verbose=0)[:2]
        timings.append(time.perf_counter() - began)
    np.savez(result, parameters=values.T[labels], seconds=min(timings))
