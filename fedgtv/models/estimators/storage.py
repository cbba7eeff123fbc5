"""Fitted estimators as bytes, through skops: loading runs no code but scikit-learn's and the caller's."""

import re
from ast import literal_eval
from collections.abc import Callable
from pickle import PicklingError
from typing import Any

import joblib

from fedgtv.errors import InputError, some

# What fitting puts into scikit-learn's own estimators, beyond the types that skops trusts.
HELPERS = re.compile(
    r"numpy\.dtype|scipy\.interpolate\._bsplines\.BSpline|scipy\._lib\.array_api_compat\.numpy\._aliases\.asarray"
    r"|sklearn\.(tree\._tree|calibration|_loss\.(loss|link)|gaussian_process\.(kernels|_gpc)|metrics\._(dist_metrics|scorer)"
    r"|neighbors\._(kd|ball)_tree|neural_network\._stochastic_optimizers|ensemble\._hist_gradient_boosting\.predictor"
    r"|model_selection\._split|utils\._(bunch|metadata_requests)|impute\._iterative|multiclass"
    r"|cluster\._bisect_k_means)\._?[A-Z]\w*"
    r"|sklearn\.cluster\._kmeans\._kmeans_single_(lloyd|elkan)|scipy\.sparse\._csr\.csr_(matrix|array)"
    r"|sklearn\.metrics\._(classification|regression|ranking)\.[a-z]\w*"
)


class Storage:
    """`estimator_of(client)` is the caller's own estimator, so the types in it are trusted."""

    def __init__(self, estimator_of: Callable[[Any], Any]) -> None:
        self.estimator_of = estimator_of
        self._last: tuple[bytes, Any] = b"", None
        self._kinds: dict[str, int] = {}

    def kind_of(self, estimator: Any) -> int:
        """A number that unfitted estimators share if they are equal."""
        try:
            digest = joblib.hash(estimator)
        except PicklingError as error:
            raise InputError(
                f"{type(estimator).__name__} could not be saved; "
                "define its functions and classes at the top level of a module"
            ) from error
        return self._kinds.setdefault(digest, len(self._kinds))

    def dump(self, client: Any, estimator: Any) -> bytes:
        from skops import io  # slow to import

        return repr(client).encode() + b"\n" + io.dumps(estimator)

    def load(self, exported: bytes) -> Any:
        from skops import io

        if exported != self._last[0]:
            client, _, stored = exported.partition(b"\n")
            types = io.get_untrusted_types(data=stored)
            if foreign := {name for name in types if not HELPERS.fullmatch(name)}:
                foreign -= set(
                    io.get_untrusted_types(data=io.dumps(self.estimator_of(literal_eval(client.decode()))))
                )
            if foreign:
                raise InputError(
                    f"the saved estimator holds {some(sorted(foreign))}, which the model does not"
                )
            self._last = exported, io.loads(stored, trusted=types)
        return self._last[1]
