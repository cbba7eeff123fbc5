"""The time and size of a run's report, beside the time of the run itself.

python -m simulations.benchmarks.reports
"""

import time

import fedgtv
from fedgtv.datasets import clustered_regression
from fedgtv.report import run_report
from simulations.tables import print_table


def main() -> None:
    rows = []
    for n in (40, 300, 10_000, 100_000):
        data = clustered_regression(n, 4, 5, n_test=2, n_groups=3, group_effect=0.5, spread=0.1)
        start = time.process_time()
        run = fedgtv.simulate(data, graph="knn", alpha=[0.01, 0.1], n_clusters=4, tol=1e-4)
        middle = time.process_time()
        size = len(run_report(run._results).encode())
        seconds = {"run, CPU s": middle - start, "report, CPU s": time.process_time() - middle}
        rows.append({"clients": n, **seconds, "report, kB": size // 1000})
    print_table(rows)


if __name__ == "__main__":
    main()
