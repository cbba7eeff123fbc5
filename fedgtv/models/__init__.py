"""Local models."""

from fedgtv.models.linear import SVM, Linear, Logistic, Softmax

__all__ = ["SVM", "Linear", "Logistic", "Softmax"]
