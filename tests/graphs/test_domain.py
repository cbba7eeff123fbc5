import numpy as np
import pandas as pd
import pytest
from sklearn.metrics.pairwise import haversine_distances
from sklearn.neighbors import kneighbors_graph

from fedgtv.errors import InputError
from fedgtv.graphs import Attributes, Coordinates

RNG = np.random.default_rng(0)
PLACES = pd.DataFrame({"latitude": RNG.uniform(-90, 90, 80), "longitude": RNG.uniform(-180, 180, 80)})
KILOMETRES = 6371.0088 * haversine_distances(np.radians(PLACES))


def test_coordinates_follow_the_haversine_distance(clients_with):
    clients = clients_with(attributes=PLACES)
    chosen = kneighbors_graph(KILOMETRES, 3, metric="precomputed").toarray()
    either = np.maximum(chosen, chosen.T)
    for rule, expected in [
        (Coordinates(k=3), either),
        (Coordinates(k=3, sparsifier="mutual"), chosen * chosen.T),
        (Coordinates(radius=3000), (KILOMETRES <= 3000) - np.eye(80)),
        (Coordinates(k=3, bandwidth=2000), either * np.exp(-((KILOMETRES / 2000) ** 2) / 2)),
    ]:
        np.testing.assert_allclose(rule.build(clients).toarray(), expected, atol=1e-5)


@pytest.mark.parametrize(("radius", "edges"), [(111.1, 0), (111.3, 1)])
def test_a_degree_across_the_date_line_is_111_kilometres(clients_with, radius, edges):
    clients = clients_with(attributes={"Lat": [0, 0], "Lon": [179.5, -179.5]})
    assert Coordinates("lat", "lon", radius=radius).build(clients).nnz == 2 * edges


def test_attributes_count_in_standard_deviations_and_mismatches(clients_with):
    days = np.array([0, 1, 5, 2])
    table = {"age": [20, 30, 40, 70], "kind": list("aabc"), "zip": [1, 9, 1, 2], "flat": [7] * 4}
    table["opened"] = pd.to_datetime(days, unit="D")
    squares = sum(np.subtract.outer(v, v) ** 2 / np.var(v) for v in (table["age"], days))
    squares += sum(np.array(table[name])[:, None] != np.array(table[name]) for name in ("kind", "zip"))
    graph = Attributes(categorical="zip", bandwidth=2).build(clients_with(attributes=table))
    np.testing.assert_allclose(graph + np.eye(4), np.exp(-squares / 8), atol=1e-6)


@pytest.mark.parametrize("n_kinds", [3, 200])
def test_radius_zero_links_equal_attributes(clients_with, n_kinds):
    kinds = np.arange(400) % n_kinds
    clients = clients_with(attributes={"kind": kinds.astype(str), "other": np.arange(400)})
    np.testing.assert_array_equal(
        Attributes("kind", radius=0).build(clients) + np.eye(400), kinds[:, None] == kinds
    )


def test_a_newcomer_links_to_the_places_near_it():
    positions, weights = Coordinates(radius=4000).link_newcomer(
        PLACES[:-1], PLACES.iloc[-1].astype(str).to_dict()
    )
    assert sorted(positions) == np.flatnonzero(KILOMETRES[-1, :-1] <= 4000).tolist()
    assert set(weights) == {1}
    with pytest.raises(InputError, match="needs the attributes 'longitude'"):
        Coordinates().link_newcomer(PLACES, {"latitude": 3})


@pytest.mark.parametrize(
    ("rule", "attributes", "message"),
    [
        (Coordinates(), None, "give the data some with `attributes`"),
        (Coordinates(), {"lat": [1, 2], "lon": [1, 2]}, "unknown client attribute 'latitude'"),
        (Coordinates(), {"latitude": [1, 120], "longitude": [1, 2]}, "client 'b' needs decimal degrees"),
        (Attributes(), {"age": [np.nan, 2]}, "client 'a' needs a value for 'age'"),
        (Attributes(categorical="agee"), {"age": [1, 2]}, "did you mean 'age'"),
    ],
)
def test_bad_attributes_are_named(clients_with, rule, attributes, message):
    with pytest.raises(InputError, match=message):
        rule.build(clients_with(attributes=attributes, ids=["a", "b"]))
