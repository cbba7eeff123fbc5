"""Judging trained models: scores, curves, certificates and tuning."""
