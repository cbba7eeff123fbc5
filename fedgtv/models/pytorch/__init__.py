"""The PyTorch side of `fedgtv.models.neural`: the only modules that import torch eagerly."""
