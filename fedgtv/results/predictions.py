"""One client's trained model, from raw inputs to the user's units and labels."""

from dataclasses import dataclass
from typing import Any

from fedgtv.arrays import Array
from fedgtv.data import Encoding
from fedgtv.errors import InputError
from fedgtv.evaluation.score_rows import probabilities
from fedgtv.models.base import Learner


@dataclass(frozen=True)
class Predictor:
    learner: Learner
    encoding: Encoding
    shared: Array
    private: Array
    exported: bytes | None

    def predict(self, X: Any) -> Array:
        return self.encoding.decode(self.answer(self.encoding.features(X)))

    def probabilities(self, X: Any) -> Array:
        if self.encoding.classes is None:
            raise InputError("a regression has no class probabilities; use predict or predict_interval")
        scores = self.learner.outputs(self.shared, self.private, self.exported, self.encoding.features(X))
        return probabilities(scores[:, : self.encoding.n_classes])

    def answer(self, features: Array) -> Array:
        """Values in the model's units, or class indices, for encoded features."""
        outputs = self.learner.outputs(self.shared, self.private, self.exported, features)
        return outputs if outputs.ndim == 1 else outputs[:, : self.encoding.n_classes].argmax(axis=1)
