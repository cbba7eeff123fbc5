"""Time and memory of loading a table, against its size and against plain pandas.

python -m simulations.benchmarks.tables [--rows 500000 1500000 5000000]
"""

import argparse
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from fedgtv.arrays import Array
from fedgtv.data import Encoding, read_table
from simulations.tables import print_table

NUMBERS = [f"x{column}" for column in range(6)]
ROWS_PER_CLIENT = 500
FORMS = {"CSV": "table.csv", "CSV, decimal commas": "european.csv", "Parquet": "table.parquet"}


def write_tables(folder: Path, n_rows: int) -> None:
    """Shuffled clients, six numbers of which one has gaps, a category and a target, in each form."""
    rng = np.random.default_rng(0)
    ids = pd.Index([f"site {client:05}" for client in range(max(n_rows // ROWS_PER_CLIENT, 1))])
    frame = pd.DataFrame(rng.normal(size=(n_rows, 7)).round(4), columns=[*NUMBERS, "y"])
    frame.loc[::100, "x0"] = np.nan
    frame["kind"] = pd.Index(["north", "south", "east", "west"])[rng.integers(4, size=n_rows)]
    frame["client"] = ids[rng.integers(len(ids), size=n_rows)]
    frame.to_parquet(folder / FORMS["Parquet"])
    unquoted = pyarrow.csv.WriteOptions(quoting_style="none")
    pyarrow.csv.write_csv(pa.Table.from_pandas(frame), folder / FORMS["CSV"], unquoted)
    european = (folder / FORMS["CSV"]).read_bytes().translate(bytes.maketrans(b",.", b";,"))
    (folder / FORMS["CSV, decimal commas"]).write_bytes(european)


def with_fedgtv(path: Path) -> Array:
    data = read_table(path, client="client", target="y")
    return data.encode(Encoding.from_summaries([data.summary()]))[0].X


def with_pandas(path: Path) -> Array:
    """The same features from a script that is told the file's form and checks nothing."""
    if path.suffix == ".parquet":
        frame = pd.read_parquet(path)
    else:
        frame = pd.read_csv(path, sep=";", decimal=",") if path.stem == "european" else pd.read_csv(path)
    frame = frame.iloc[np.argsort(pd.factorize(frame["client"])[0], kind="stable")]
    numbers = frame[NUMBERS]
    kinds = pd.get_dummies(frame["kind"], dtype=float)
    return np.hstack([((numbers - numbers.mean()) / numbers.std(ddof=0)).fillna(0), kinds - kinds.mean()])


def measure(load: Callable[[Path], Array], path: Path) -> tuple[float, float, Array]:
    """CPU seconds, the rise of peak memory in MB, and some of the features."""
    memory, start = _peak_megabytes(), time.process_time()
    X = load(path)
    return time.process_time() - start, _peak_megabytes() - memory, X[::1000]


def _peak_megabytes() -> float:
    # Linux only. getrusage would report the parent's peak, which a child inherits.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1000


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def compare(form: str, path: Path, n_rows: int) -> dict[str, Any]:
    seconds, memory, ours = in_fresh_process(measure, with_fedgtv, path)
    their_seconds, their_memory, theirs = in_fresh_process(measure, with_pandas, path)
    np.testing.assert_allclose(ours, theirs, atol=1e-9)
    return {
        "Form": form,
        "Rows": n_rows,
        "File MB": path.stat().st_size / 1e6,
        "CPU seconds": seconds,
        "Seconds per million rows": seconds / n_rows * 1e6,
        "Peak MB": memory,
        "MB per million rows": memory / n_rows * 1e6,
        "Time / pandas": seconds / their_seconds,
        "Memory / pandas": memory / their_memory,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[500_000, 1_500_000, 5_000_000])
    results = []
    for n_rows in parser.parse_args().rows:
        with TemporaryDirectory() as folder:
            in_fresh_process(write_tables, Path(folder), n_rows)
            results += [compare(form, Path(folder, name), n_rows) for form, name in FORMS.items()]
    print_table(sorted(results, key=lambda row: row["Form"]))


if __name__ == "__main__":
    main()
