"""A folder of format version 1, as it was stored. It must keep opening, so never write it anew."""

import shutil
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
from numpy.testing import assert_allclose, assert_array_equal

import fedgtv
from fedgtv.api.simulation import run_scenario
from fedgtv.config.scenario import Scenario
from tests.reference import Problem, dense_solution

STORED = Path(__file__).with_name("version1")


def test_the_run_opens_whole():
    run = fedgtv.load_run(STORED)
    W = np.load(STORED / "parameters.npz")["parameters"]
    assert (run.alpha, run.rounds, run.converged) == (0.5, 4, False)
    assert_allclose(run.predict(3, np.eye(2)), W[3, :2] + W[3, 2])
    assert_array_equal(run.clusters, pd.read_csv(STORED / "clients.csv")["cluster"])
    assert set(run.graph.edges) == {
        tuple(edge) for edge in pd.read_csv(STORED / "edges.csv").to_numpy()[:, :2]
    }


def test_its_scenario_resumes_from_its_checkpoint(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "run")
    scenario = Scenario.read(folder / "scenario.toml", ["max_rounds=100", "tol=1e-10"])
    run = run_scenario(scenario, folder, resume=True)
    Xs, ys = zip(*map(scenario.load_data().train.of, range(6)), strict=True)
    problem = Problem(Xs, ys, nx.to_numpy_array(run.graph))
    assert_allclose(run.parameters, dense_solution(problem, 0.5, intercept=True), atol=1e-8)
