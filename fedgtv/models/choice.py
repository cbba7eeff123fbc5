"""From the `model` option to a `Model`."""

from typing import Any

from fedgtv.models.base import Model, Schema
from fedgtv.models.linear import SVM, Linear, Logistic, Softmax
from fedgtv.models.neural import CNN, MLP
from fedgtv.models.numpy_model import NumpyModel
from fedgtv.support import plugins

MODELS: dict[str, Any] = {
    "linear": Linear,
    "logistic": Logistic,
    "softmax": Softmax,
    "svm": SVM,
    "mlp": MLP,
    "cnn": CNN,
}


def as_model(spec: Any) -> Model:
    model = plugins.resolve("model", spec, MODELS)
    return model if isinstance(model, Model) else NumpyModel(model)


def describe_model(model: Model) -> dict[str, Any] | None:
    """The table from which `as_model` rebuilds the model without any code of the user's, if there is one."""
    return plugins.describe(model, MODELS)


def model_for(schema: Schema, ridge: float | None = None) -> Model:
    kind = Linear if schema.task == "regression" else Logistic if schema.n_classes <= 2 else Softmax
    return kind() if ridge is None else kind(ridge=ridge)
