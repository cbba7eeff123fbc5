"""Similarity graphs: what clients release, and the rules that link them."""
