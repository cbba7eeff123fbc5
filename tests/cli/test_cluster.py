from io import StringIO
from pathlib import Path

import networkx as nx
import pandas as pd
import pytest
import typer
from sklearn.metrics import adjusted_rand_score as ari
from typer.testing import CliRunner

from fedgtv import InputError
from fedgtv.cli.cluster import cluster
from fedgtv.clustering.generators import elliptical_points
from fedgtv.errors import FedGTVWarning

app = typer.Typer()
app.command()(cluster)
POINTS = elliptical_points(200)


def invoke(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


def clusters(line):
    return pd.read_csv(StringIO(invoke(line).stdout), index_col="node")["cluster"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nx.to_pandas_edgelist(nx.barbell_graph(6, 0)).to_csv("edges.csv", index=False)
    nodes = pd.DataFrame({"node": range(12), "Sex": ["f", "m"] * 6, "side": [*"llllllrrrrrr"]})
    nodes[::-1].to_csv("nodes.csv", index=False)
    table = pd.DataFrame(POINTS.rows, columns=["x", "y"]).assign(sex=POINTS.groups)
    table.assign(id=range(1000, 1200)).to_csv("points.csv", index=False)


def test_an_edge_list_alone_is_cut_at_its_bridge():
    assert clusters("edges.csv -k 2").sort_index().tolist() == [0] * 6 + [1] * 6


def test_groups_are_matched_by_node_and_the_figures_go_to_standard_error():
    result = invoke("edges.csv --node-table nodes.csv --group sex -k 2 --out out.csv")
    assert pd.read_csv("out.csv").to_dict("list") == {
        "node": [*range(11, -1, -1)],
        "cluster": [0] * 6 + [1] * 6,
    }
    assert result.stdout == ""
    assert f"normalised cut {2 / 31:.3f}" in result.stderr
    assert "balance: minimum 1.000" in result.stderr


def test_groups_that_follow_the_bridge_are_mixed():
    found = clusters("edges.csv --node-table nodes.csv --group side,sex -k 2 --slack 0")
    assert pd.crosstab(found, found.index < 6).to_numpy().min() >= 2


@pytest.mark.parametrize("options", ["--affinity rbf", "--features X,y --n-neighbors 80"])
def test_a_feature_table_is_clustered_without_its_ids_and_groups(options):
    found = clusters(f"points.csv --group sex -k 2 {options}")
    assert found.index.tolist() == list(range(1000, 1200))
    assert ari(found, POINTS.clusters) > 0.9


def test_links_are_read_by_node_id():
    Path("must.csv").write_text("source,target\n0,11\n")
    Path("cannot.csv").write_text("source,target\n1,2\n")
    found = clusters("edges.csv --node-table nodes.csv -k 2 --must-link must.csv --cannot-link cannot.csv")
    assert found[0] == found[11]
    assert found[1] != found[2]
    with pytest.raises(InputError, match=r"nodes '(0|11)' and '(0|11)' cannot link"):
        invoke("edges.csv -k 2 --must-link must.csv --cannot-link must.csv")


def test_a_node_without_edges_is_kept_and_a_formula_stays_text():
    Path("nodes.csv").write_text("node\n" + "\n".join([*map(str, range(12)), "=1+1"]))
    with pytest.warns(FedGTVWarning, match="2 connected components"):
        assert invoke("edges.csv --node-table nodes.csv -k 2").stdout.endswith("'=1+1,1\n")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("d,,f", "column 'x'.*line 5"),
        ("d,four,f", "'four'"),
        ("d,4,", "needs a group"),
        ("a,4,f", "the id 'a'"),
    ],
)
def test_a_bad_cell_is_named(row, message):
    Path("bad.csv").write_text(f"id,x,sex\na,1,f\nb,2,m\nc,3,m\n{row}\n")
    with pytest.raises(InputError, match=message):
        invoke("bad.csv --affinity rbf --group sex -k 2")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("missing.csv", "cannot read"),
        ("edges.csv --group sex", "need --node-table"),
        ("edges.csv --node-table nodes.csv --group sexx", "did you mean 'Sex'"),
        ("edges.csv -k 13", "at most 12"),
        ("edges.csv --gamma 1", "gamma applies"),
        ("edges.csv --n-neighbors 3", "--n-neighbors applies"),
        ("edges.csv --assign-labels kmeans --slack 0", "--slack applies"),
        ("edges.csv --out nowhere/out.csv", "cannot write"),
        ("edges.csv --out edges.csv", "overwrite the input"),
        ("points.csv --features x --node-table nodes.csv", "--node-table applies"),
        ("nodes.csv --affinity rbf", "no numeric feature"),
    ],
)
def test_bad_options_are_refused(line, message):
    with pytest.raises(InputError, match=message):
        invoke(line)
