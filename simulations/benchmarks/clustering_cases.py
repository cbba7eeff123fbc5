"""The graphs that the clustering benchmarks and reproductions run on."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from sklearn.preprocessing import scale

from fedgtv.clustering.affinity import rbf_affinity
from fedgtv.clustering.generators import elliptical_points, m_sbm, rand_laplace
from fedgtv.clustering.neighbors import neighbor_affinity
from fedgtv.data.io.edges import read_edges


class Case(NamedTuple):
    name: str
    weights: Any
    groups: Any
    k: int


def real_graph(data: Path, name: str, k: int) -> Case:
    """From `name`/edges.csv (source, target) and `name`/nodes.csv (node, group)."""
    nodes = pd.read_csv(data / name / "nodes.csv")
    edges = read_edges(data / name / "edges.csv", nodes["node"].tolist())
    return Case(name, edges.matrix, nodes["group"].to_numpy(), k)


def thyroid(data: Path, k: int) -> Case:
    nodes = pd.read_csv(data / "thyroid" / "nodes.csv")
    rows = scale(nodes.drop(columns=["node", "group", "split"]))
    return Case("thyroid", rbf_affinity(rows, None).weights, nodes["group"].to_numpy(), k)


def sbm(n: int, k: int) -> Case:
    graph = m_sbm(n, k, 5)
    return Case("m-SBM", graph.weights, graph.groups, k)


def laplace(n: int, k: int) -> Case:
    graph = rand_laplace(n)
    return Case("RandLaplace", graph.weights, graph.groups, k)


def kernel(n: int, k: int) -> Case:
    points = elliptical_points(n, k)
    return Case("ellipses, RBF", rbf_affinity(scale(points.rows), None).weights, points.groups, k)


def neighbors(n: int, k: int) -> Case:
    points = elliptical_points(n, k)
    return Case("ellipses, 10 neighbours", neighbor_affinity(points.rows, 10)[0].weights, points.groups, k)


def headline_cases(data: Path | None) -> Iterator[Case]:
    if data is not None:
        yield real_graph(data, "lastfm", 25)
        yield real_graph(data, "credit", 10)
        yield thyroid(data, 25)
    yield sbm(10_000, 50)
    yield laplace(10_000, 25)
