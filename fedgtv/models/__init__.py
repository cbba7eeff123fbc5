"""Local models. An object with `loss`, `gradient` and `predict` is a model too."""

from fedgtv.models.estimators.model import Sklearn
from fedgtv.models.linear import SVM, Linear, Logistic, Softmax
from fedgtv.models.neural import CNN, MLP, Torch

__all__ = ["CNN", "MLP", "SVM", "Linear", "Logistic", "Sklearn", "Softmax", "Torch"]
