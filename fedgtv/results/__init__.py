"""A finished run: predictions, joining clients and the run folder."""
