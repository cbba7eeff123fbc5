"""Reports."""

from fedgtv.results import Results


def run_report(results: Results) -> str:
    return "<!doctype html><title>fedgtv</title>"
