"""A finished run in the terminal."""

from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

LISTED_CLUSTERS = 20


def show_run(summary: dict[str, Any], folder: Path) -> None:
    console = Console(markup=False, highlight=False, emoji=False)  # users' names stay text
    method = (
        summary["method"]
        if summary["alpha"] is None
        else f"{summary['penalty']} penalty, alpha {summary['alpha']:g}"
    )
    console.print(
        f"{summary['clients']:,} clients, {summary['rows']:,} training rows; {summary['model']} model, "
        f"{method}; {'converged' if summary['converged'] else 'stopped'} after {summary['rounds']:,} rounds"
    )
    console.print(_methods(summary))
    if summary["clusters"]:
        metric = "mean squared error" if summary["task"] == "regression" else "accuracy"
        console.print(_clusters(summary["clusters"], metric))
    for note in summary["notes"]:
        console.print(f"- {note}", soft_wrap=True)
    console.print(f"\nSaved in {folder}; open {folder / 'report.html'}", soft_wrap=True)


def _methods(summary: dict[str, Any]) -> Table:
    rows = "held-out" if summary["scored_on"] == "test" else "training"
    table = _table("method", f"{rows} {summary['metric']}", "worst tenth of clients", "total rounds")
    for name, figures in summary["methods"].items():
        table.add_row(
            name, _figure(figures["score"]), _figure(figures["worst_decile"]), f"{figures['rounds']:,}"
        )
    return table


def _clusters(clusters: dict[str, Any], metric: str) -> Table:
    kinds = {kind: clusters[kind] for kind in ("fair", "plain") if clusters[kind]}
    headers = {"min_balance": "min balance", "ari": "ARI", "score": f"{metric} of cluster models"}
    headers = {key: header for key, header in headers.items() if key in clusters["plain"]}
    table = _table("clusters", "sizes", *headers.values())
    for kind, record in kinds.items():
        sizes = ", ".join(f"{size:,}" for size in record["sizes"][:LISTED_CLUSTERS])
        sizes += ", ..." * (len(record["sizes"]) > LISTED_CLUSTERS)
        table.add_row(f"{len(record['sizes'])} {kind}", sizes, *(_figure(record[key]) for key in headers))
    if "population_balance" in clusters:
        table.add_row("population", "", _figure(clusters["population_balance"]))
    return table


def _table(first: str, *others: str) -> Table:
    table = Table(first, box=box.SIMPLE_HEAD)
    for header in others:
        table.add_column(header, justify="right")
    return table


def _figure(value: float) -> str:
    return f"{value:.3f}" if 0.1 <= abs(value) < 1000 or value == 0 else f"{value:.3g}"
