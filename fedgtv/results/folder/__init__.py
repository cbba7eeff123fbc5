"""The run folder. docs/run-folder.md describes its format."""

FORMAT_VERSION = 1
SUMMARY = "summary.json"
