"""Solvers of the fair embedding, one a file. Each is `solve(problem, k, settings) -> Solution`."""
