"""Each method against a plain loop of its paper's algorithm, on a convex model and on a small network."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pytest
import torch
from torch import nn

import fedgtv
from fedgtv.methods import fedem, ifca

ROUNDS, RATE, COUNTS = 3, 0.2, np.array([7, 12, 9, 12])
CLIENTS = range(len(COUNTS))
rng = np.random.default_rng(0)
XS = [rng.normal(size=(count, 3)) for count in COUNTS]
YS = [(X @ rng.normal(size=(3, 3))).argmax(axis=1) for X in XS]
DATA = fedgtv.FederatedData.from_arrays(XS, YS, task="classification")


def network():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3)).double()


@dataclass
class Case:
    """A model for fedgtv, and the same model as a function of one vector."""

    convex: bool

    def __post_init__(self):
        self.body = 9 if self.convex else 16
        flat = nn.utils.parameters_to_vector(network().parameters())
        self.start = np.zeros(12) if self.convex else flat.detach().numpy()

    def run(self, name, **settings):
        if self.convex:
            model, settings = "softmax", {"learning_rate": RATE, "ridge": 0.0} | settings
        else:
            model = fedgtv.models.Torch(network, learning_rate=RATE, local_steps=1)
        method = {"name": name, "rounds": ROUNDS, "passes": 2} | settings
        return fedgtv.simulate(DATA, model=model, method=method, n_clusters=None, nodes=2)

    def log_probabilities(self, w, X):
        X = torch.tensor(X)
        if self.convex:
            return (X @ w[:9].view(3, 3) + w[9:]).log_softmax(1)
        hidden = torch.tanh(X @ w[:12].view(4, 3).T + w[12:16])
        return (hidden @ w[16:28].view(3, 4).T + w[28:]).log_softmax(1)

    def row_losses(self, w, client):
        return -self.log_probabilities(torch.as_tensor(w), XS[client])[range(COUNTS[client]), YS[client]]

    def steps(self, w, client, count=2, anchor=0.0, pull=0.0, mask=1.0, weights=1.0):
        """A network takes the pull implicitly, as a proximal gradient step."""
        for _ in range(count):
            leaf = torch.tensor(w, requires_grad=True)
            (self.row_losses(leaf, client) * torch.as_tensor(weights)).mean().backward()
            slope = mask * leaf.grad.numpy() + pull * (w - anchor)
            w = w - RATE * slope / (1 if self.convex else 1 + RATE * pull)
        return w

    def fedavg(self, pull=0.0):
        w = self.start
        for _ in range(ROUNDS):
            w = np.average([self.steps(w, i, anchor=w, pull=pull) for i in CLIENTS], 0, COUNTS)
        return w


@pytest.fixture(params=[True, False], ids=["convex", "network"])
def case(request):
    return Case(request.param)


def agree(run, expected):
    assert np.abs(expected).max() > 0.05
    np.testing.assert_allclose(run.parameters, np.broadcast_to(expected, run.parameters.shape), atol=1e-11)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("fedavg", {"paper": True}),
        ("fedprox", {"mu": 0}),
        ("fedper", {"personal_layers": 0}),
        ("fedavg_ft", {"fine_tuning": 0, "paper": True}),
        ("cfl", {"paper": True, "eps1": 0, "eps2": 0}),
    ],
)
def test_fedavg_and_the_limits_that_equal_it(case, name, settings):
    agree(case.run(name, **settings), case.fedavg())


def test_fedprox(case):
    agree(case.run("fedprox", mu=0.7), case.fedavg(0.7))


def test_fine_tuning(case):
    shared = case.fedavg()
    agree(case.run("fedavg_ft", paper=True, fine_tuning=3), [case.steps(shared, i, 3) for i in CLIENTS])


def test_fedper(case):
    W = np.tile(case.start, (4, 1))
    for _ in range(ROUNDS):
        W = np.array([case.steps(W[i], i) for i in CLIENTS])
        W[:, : case.body] = np.average(W[:, : case.body], 0, COUNTS)
    agree(case.run("fedper"), W)


def test_fedrep(case):
    W, in_body = np.tile(case.start, (4, 1)), np.arange(len(case.start)) < case.body
    for _ in range(ROUNDS):
        W = np.array([case.steps(case.steps(W[i], i, 3, mask=~in_body), i, mask=in_body) for i in CLIENTS])
        W[:, in_body] = W[:, in_body].mean(axis=0)
    agree(case.run("fedrep", tau=3), W)


def test_pfedme(case):
    lam, eta, beta, w, thetas = 1.5, 0.3, 1.4, case.start, [case.start] * 4
    for _ in range(ROUNDS):
        own = [w] * 4
        for i in [*CLIENTS] * 2:
            thetas[i] = case.steps(thetas[i], i, anchor=own[i], pull=lam)
            own[i] = own[i] - eta * lam * (own[i] - thetas[i])
        w = (1 - beta) * w + beta * np.mean(own, axis=0)
    agree(case.run("pfedme", lam=lam, eta=eta, beta=beta, local_rounds=2), thetas)


def test_fedamp(case):
    lam, sigma, alpha, W = 0.1, 0.5, 0.1, [case.start] * 4
    for _ in range(ROUNDS):
        clouds = []
        for own in W:
            xi = [alpha * np.exp(-np.sum((own - other) ** 2) / sigma) / sigma for other in W]
            clouds.append(own + sum(weight * (other - own) for weight, other in zip(xi, W, strict=True)))
        W = [case.steps(W[i], i, anchor=clouds[i], pull=lam / alpha) for i in CLIENTS]
    agree(case.run("fedamp", lam=lam, sigma=sigma, alpha=alpha), W)


@pytest.fixture
def starts(case, monkeypatch):
    """The first is the usual start."""
    table = case.start + np.random.default_rng(3).normal(size=(2, len(case.start))) * [[0], [0.3]]
    for module in (fedem, ifca):
        monkeypatch.setattr(module, "random_starts", lambda clients, count: table[:count].copy())
    return table


def test_fedem_and_its_predictions(case, starts):
    thetas, pi = starts, np.full((4, 2), 0.5)
    for _ in range(ROUNDS):
        trained = []
        for i in CLIENTS:
            q = pi[i] * np.exp(-np.column_stack([case.row_losses(theta, i) for theta in thetas]))
            q /= q.sum(axis=1, keepdims=True)
            pi[i] = q.mean(axis=0)
            trained.append([case.steps(thetas[m], i, weights=q[:, m]) for m in (0, 1)])
        thetas = np.average(trained, 0, COUNTS)
    run = case.run("fedem", components=2)
    agree(run, pi @ thetas)
    mixtures = [
        sum(pi[i, m] * case.log_probabilities(torch.tensor(thetas[m]), XS[i]).exp().numpy() for m in (0, 1))
        for i in CLIENTS
    ]
    rows = np.random.default_rng(0).normal(size=(200, 3))
    mixed = sum(pi[1, m] * case.log_probabilities(torch.tensor(thetas[m]), rows).exp() for m in (0, 1))
    np.testing.assert_array_equal(run.predict(1, rows), mixed.argmax(1))
    losses = np.concatenate([-np.log(mixtures[i][range(COUNTS[i]), YS[i]]) for i in CLIENTS])
    assert run.summary["methods"]["fedem"]["loss"] == pytest.approx(losses.mean())


def test_one_component_or_one_cluster_is_fedavg(case, starts):
    agree(case.run("fedem", components=1), case.fedavg())
    w = case.start
    for _ in range(ROUNDS):
        w = np.mean([case.steps(w, i) for i in CLIENTS], axis=0)
    agree(case.run("ifca", paper=True, clusters=1), w)


def test_the_papers_ifca(case, starts):
    starts[:] = [case.steps(case.start, i, 5) for i in (0, 1)]
    table = starts.copy()
    for _ in range(ROUNDS):
        picks = np.array([np.argmin([case.row_losses(w, i).mean() for w in table]) for i in CLIENTS])
        trained = np.array([case.steps(table[picks[i]], i) for i in CLIENTS])
        for cluster in set(picks):
            table[cluster] = trained[picks == cluster].mean(axis=0)
    assert len(set(picks)) == 2
    agree(case.run("ifca", paper=True, clusters=2), table[picks])


def test_the_papers_cfl(case):
    clusters, W = [tuple(CLIENTS)], np.tile(case.start, (4, 1))
    for _ in range(ROUNDS):
        updates = np.array([case.steps(W[i], i) - W[i] for i in CLIENTS])
        lengths = np.linalg.norm(updates, axis=1)
        cosines = updates @ updates.T / np.outer(lengths, lengths)
        for members in list(clusters):
            mean = np.average(updates[[*members]], 0, COUNTS[[*members]])
            W[[*members]] += mean
            if len(members) > 1 and np.linalg.norm(mean) < 10 and lengths[[*members]].max() > 0.01:
                cuts = [
                    (half, tuple(set(members) - set(half)))
                    for size in range(1, len(members))
                    for half in combinations(members, size)
                ]
                cut = min(cuts, key=lambda cut: cosines[np.ix_(*cut)].max())
                if np.sqrt((1 - cosines[np.ix_(*cut)].max()) / 2) > 0.6:
                    clusters.remove(members)
                    clusters += cut
    assert len(clusters) > 1
    agree(case.run("cfl", paper=True, eps1=10, eps2=0.01, gamma_max=0.6), W)
