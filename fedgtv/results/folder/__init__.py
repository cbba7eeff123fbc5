"""The run folder. docs/run-folder.md describes its format."""

FORMAT_VERSION = 2
SUMMARY = "summary.json"
