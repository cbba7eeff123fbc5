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
from fedgtv.cli.output import write_table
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


def test_the_command_says_what_it_read():
    said = invoke("edges.csv --node-table nodes.csv --group sex -k 2").stderr
    assert "Read 12 nodes from nodes.csv: ids in 'node', 2 groups by 'Sex'." in said
    assert (
        "Read 12 nodes and 31 edges from edges.csv: an edge list, ends in columns 'source' and 'target'"
        in said
    )


def test_row_numbers_are_no_feature_and_the_features_are_listed():
    x = [10 * (at % 2) + at / 100 for at in range(60)]
    pd.DataFrame({"rownames": range(1, 61), "x": x}).to_csv("t.csv", index=False)
    with pytest.warns(FedGTVWarning) as caught:
        result = invoke("t.csv --affinity nearest_neighbors -k 2")
    assert "Left out 'rownames': it numbers the rows" in str(caught[0].message)
    assert "numbered from 1, features 'x'." in result.stderr
    assert pd.read_csv(StringIO(result.stdout))["cluster"].tolist() == [0, 1] * 30


@pytest.mark.parametrize(
    ("header", "delimiter", "options"),
    [("id sex\n", " ", "--group sex"), ("", "\t", "--group 2 --no-header")],
)
def test_node_tables_with_spaces_or_without_a_header(header, delimiter, options):
    Path("n.txt").write_text(header + "".join(f"{node}{delimiter}{'fm'[node % 2]}\n" for node in range(12)))
    assert clusters(f"edges.csv --node-table n.txt -k 2 {options}").tolist() == [0] * 6 + [1] * 6


@pytest.mark.parametrize("line", ["edges.csv --node-table t.txt", "t.txt --affinity rbf -k 2"])
def test_a_first_row_is_never_swallowed_as_a_header(line):
    Path("t.txt").write_text("".join(f"{node}\t{node % 3 - 0.5}\n" for node in range(12)))
    with pytest.raises(InputError, match=r"line 1 .* looks like a row.*--no-header"):
        invoke(line)


def test_groups_come_from_a_graph_files_own_attributes():
    nx.write_graphml(nx.karate_club_graph(), "karate.graphml")
    result = invoke("karate.graphml --group club -k 2 --slack 0 --min-size 16")
    assert "34 nodes and 78 edges" in result.stderr
    found = pd.read_csv(StringIO(result.stdout))["cluster"]
    clubs = [club for _, club in nx.karate_club_graph().nodes(data="club")]
    assert pd.crosstab(found, clubs).to_numpy().min() >= 8


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_failed_write_is_one_line(monkeypatch):
    with Path("/dev/full").open("w") as full:
        monkeypatch.setattr("sys.stdout", full)
        with pytest.raises(InputError, match="cannot write the output: No space left"):
            write_table(pd.DataFrame({"prediction": [1.5]}), None)
        assert full.closed
