"""Reading a run folder. No code in it runs unless the caller trusts it."""

import json
import pickle
import tomllib
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import pandas as pd
from scipy import sparse

from fedgtv.arrays import Array
from fedgtv.config.scenario import Scenario
from fedgtv.data import Encoding
from fedgtv.errors import InputError
from fedgtv.evaluation.results import Results, Trained
from fedgtv.models.base import Model, Schema
from fedgtv.models.choice import as_model
from fedgtv.results.folder import FORMAT_VERSION, SUMMARY
from fedgtv.results.folder.migration import migrate_summary

NEEDED = {
    "alpha",
    "rounds",
    "total_rounds",
    "converged",
    "methods",
    "clusters",
    "notes",
    "task",
    "metric",
    "scored_on",
}


def read_run(folder: Path, model: Any, trust: bool) -> tuple[Results, Model, dict[str, Any]]:
    if not (folder / SUMMARY).is_file():
        raise InputError(f"{folder} holds no finished run: it has no {SUMMARY}")
    try:
        version = json.loads((folder / SUMMARY).read_bytes())["format_version"]
        if version > FORMAT_VERSION:
            raise InputError(f"{folder} has format version {version}, which needs a newer fedgtv")
        stored = json.loads((folder / "federation.json").read_bytes())
        results, description = _results(folder, stored), stored["model"]
        for key in NEEDED - results.summary.keys():
            raise KeyError(key)
        scenario = tomllib.loads((folder / "scenario.toml").read_text("utf-8"))
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"the run in {folder} is damaged: the entry {error} is missing") from error
    except (OSError, EOFError, ValueError, TypeError, AttributeError, BadZipFile) as error:
        raise InputError(f"the run in {folder} is damaged: {error}") from error
    if model is not None:
        return results, as_model(model), scenario
    return results, _stored_model(folder, description, scenario, trust), scenario


def _results(folder: Path, stored: dict[str, Any]) -> Results:
    with np.load(folder / "parameters.npz") as file:
        arrays = dict(file)
    ids = list(map(_hashable, stored["ids"]))
    columns = {
        name: arrays[f"column/{name}"] if values is None else pd.Series(map(_hashable, values)).to_numpy()
        for name, values in stored["columns"].items()
    }
    parts = tuple(arrays[f"graph/{part}"] for part in ("data", "indices", "indptr"))
    graph = sparse.csr_array(parts, (len(ids), len(ids)))
    graph.check_format()
    baselines = {
        name: Trained(*_models(arrays, f"baseline {place}/"))
        for place, name in enumerate(stored.get("baselines", ()))
    }
    own, exported = _models(arrays, "")
    return Results(
        migrate_summary(stored["summary"]),
        ids,
        columns,
        own,
        graph,
        pd.read_csv(folder / "history.csv", engine="pyarrow"),
        Encoding.from_dict(stored["encoding"]),
        Schema.from_dict(stored["schema"]),
        None if stored["attributes"] is None else pd.DataFrame(stored["attributes"]),
        exported,
        baselines,
        pd.DataFrame(stored.get("curves", {"method": [], "round": [], "bytes": []})),
    )


def _models(arrays: dict[str, Array], prefix: str) -> tuple[dict[str, Array], list[bytes] | None]:
    """One method's arrays, and what it exported."""
    own = {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
    exported = None
    if "exported/bytes" in own:
        exported = list(map(bytes, np.split(own["exported/bytes"], np.cumsum(own["exported/sizes"])[:-1])))
    return {name: array for name, array in own.items() if "/" not in name}, exported


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list) else value


def _stored_model(
    folder: Path, description: dict[str, Any] | None, scenario: dict[str, Any], trust: bool
) -> Model:
    # Anything with a colon could name a module to import.
    if description is not None and (trust or ":" not in "".join(map(str, description.values()))):
        return as_model(description)
    if not trust:
        raise InputError(
            f"the run in {folder} has a custom model, and loading that runs code; "
            "pass the model in, or trust the folder (trust=True, or --trust)"
        )
    if not (folder / "model.pickle").is_file():
        raise InputError(f"the model of the run in {folder} could not be saved; pass it in as model=")
    modules = Path(scenario.get("folder", folder))
    try:
        with Scenario({}, None, modules if modules.is_dir() else folder).importing():
            return pickle.loads((folder / "model.pickle").read_bytes())
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"cannot load the model of the run in {folder}: {error}; pass it in as model="
        ) from error
