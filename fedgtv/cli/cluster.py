"""`fedgtv cluster`."""

import sys
import warnings
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedgtv.cli.output import check_out, write_table


def cluster(
    file: Annotated[Path, Argument(help="A graph file; with --features or --affinity, a feature table.")],
    n_clusters: Annotated[int, Option("--n-clusters", "-k", help="How many clusters.")] = 5,
    node_table: Annotated[Path | None, Option(help="For a graph: a row a node, with its group.")] = None,
    group: Annotated[str | None, Option(help="Columns to balance, such as sex or sex,age.")] = None,
    node: Annotated[str | None, Option(help="The column of node ids. Default: node or id.")] = None,
    features: Annotated[str | None, Option(help="Columns to cluster by. Default: all numeric.")] = None,
    affinity: Annotated[str | None, Option(help="nearest_neighbors (the default) or rbf.")] = None,
    standardize: Annotated[bool, Option(help="Scale each feature to variance 1.")] = True,
    n_neighbors: Annotated[int | None, Option(help="For nearest_neighbors. Default: 10.")] = None,
    gamma: Annotated[float | None, Option(help="For rbf. Default: 1 / features.")] = None,
    slack: Annotated[float | None, Option(help="From 0, strict balance, to 1. Default: 0.2.")] = None,
    assign_labels: Annotated[str, Option(help="balanced, or kmeans for no guarantee.")] = "balanced",
    must_link: Annotated[Path | None, Option(help="An edge list of nodes to keep together.")] = None,
    cannot_link: Annotated[Path | None, Option(help="An edge list of nodes to keep apart.")] = None,
    solver: Annotated[str, Option(help="auto, block, arpack, dense or admm.")] = "auto",
    tol: Annotated[float | None, Option(help="The solver's tolerance.")] = None,
    max_iter: Annotated[int | None, Option(help="The solver's iteration limit.")] = None,
    seed: int = 0,
    out: Annotated[Path | None, Option(help="Write the CSV here, not to standard output.")] = None,
    min_size: Annotated[int | None, Option(help="The fewest nodes in a cluster.")] = None,
    edge_columns: Annotated[
        str | None, Option(help="An edge list's source, target and optionally weight, as from,to or 2,3.")
    ] = None,
    header: Annotated[
        bool | None,
        Option(
            "--header/--no-header", help="Whether the first line names the columns. If not, they are 1, 2..."
        ),
    ] = None,
    sheet: Annotated[str | None, Option(help="The sheet of an Excel file.")] = None,
    encoding: Annotated[str | None, Option(help="Of text files. By default it is detected.")] = None,
    delimiter: Annotated[str | None, Option(help="Of text files. By default it is detected.")] = None,
    decimal: Annotated[str | None, Option(help="The decimal mark, where a file does not show it.")] = None,
) -> None:
    """Cluster a graph or a table into balanced clusters. Print each node's cluster as CSV."""
    import pandas as pd

    from fedgtv.clustering import FairSpectralClustering
    from fedgtv.clustering.estimator import check_options
    from fedgtv.clustering.files import read_graph, read_pairs, read_points
    from fedgtv.clustering.metrics import describe
    from fedgtv.data.io.files import TextOptions
    from fedgtv.errors import FedGTVWarning, InputError

    affinity = affinity or ("precomputed" if features is None else "nearest_neighbors")
    is_graph = affinity == "precomputed"
    given = {"slack": slack, "n_neighbors": n_neighbors, "gamma": gamma, "tol": tol, "max_iter": max_iter}
    given["min_size"] = min_size
    model = FairSpectralClustering(
        n_clusters, affinity=affinity, solver=solver, assign_labels=assign_labels, random_state=seed
    ).set_params(**{name: value for name, value in given.items() if value is not None})
    check_options(model)
    misplaced = {
        "--node-table applies to a graph": node_table and not is_graph,
        "--features and --no-standardize apply to a feature table": is_graph
        and (features or not standardize),
        "--n-neighbors applies to nearest_neighbors": n_neighbors and affinity != "nearest_neighbors",
        "--slack applies to balanced labels": slack is not None and assign_labels != "balanced",
        "--edge-columns applies to an edge list": edge_columns and not is_graph,
        "--node needs --node-table, or for a feature table --features or --affinity": (
            is_graph and not node_table and node
        ),
    }
    for message in filter(misplaced.get, misplaced):
        raise InputError(message)
    inputs = [file, node_table, must_link, cannot_link]
    check_out(out, inputs)
    options = TextOptions(sheet, encoding, delimiter, decimal, header)
    options.check_used(filter(None, inputs))

    if is_graph:
        nodes = read_graph(file, node_table, node, group, edge_columns, options)
    else:
        nodes = read_points(file, node, group, features, standardize, options)
    print(*nodes.account, sep="\n", file=sys.stderr)
    links = [read_pairs(path, nodes.ids, options) if path else None for path in (must_link, cannot_link)]
    model.fit_quietly(nodes.data, nodes.groups, *links, names=nodes.ids)
    for note in model.notes_:
        warnings.warn(note, FedGTVWarning, stacklevel=1)
    write_table(pd.DataFrame({"node": nodes.ids, "cluster": model.labels_}), out)
    print(describe(model.affinity_matrix_, model.labels_, nodes.groups), file=sys.stderr)
    print(
        f"solver {model.solver_}: cost {model.cost_:.6g}, fairness residual {model.fairness_residual_:.1e}, "
        f"{'converged' if model.converged_ else 'not converged'}",
        file=sys.stderr,
    )
