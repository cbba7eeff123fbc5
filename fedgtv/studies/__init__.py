"""Sweeps: a scenario over a grid of options, times seeds, times methods."""

from fedgtv.studies.folder import load_study
from fedgtv.studies.study import Study
from fedgtv.studies.sweeping import sweep

__all__ = ["Study", "load_study", "sweep"]
