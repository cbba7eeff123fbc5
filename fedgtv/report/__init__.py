"""Self-contained HTML pages, and the plots in them."""

from fedgtv.report.run_page import run_report, run_summary

__all__ = ["run_report", "run_summary"]
