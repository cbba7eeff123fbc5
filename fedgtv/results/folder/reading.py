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

from fedgtv.config.scenario import Scenario
from fedgtv.data import Encoding
from fedgtv.errors import InputError
from fedgtv.evaluation.results import Results
from fedgtv.models.base import Model, Schema
from fedgtv.models.choice import as_model
from fedgtv.results.folder import FORMAT_VERSION, SUMMARY


def read_run(folder: Path, model: Any, trust: bool) -> tuple[Results, Model, dict[str, Any]]:
    if not (folder / SUMMARY).is_file():
        raise InputError(f"{folder} holds no finished run: it has no {SUMMARY}")
    try:
        version = json.loads((folder / SUMMARY).read_bytes())["format_version"]
        if version > FORMAT_VERSION:
            raise InputError(f"{folder} has format version {version}, which needs a newer fedgtv")
        stored = json.loads((folder / "federation.json").read_bytes())
        results = _results(folder, stored)
        scenario = tomllib.loads((folder / "scenario.toml").read_text("utf-8"))
    except InputError:
        raise
    except (OSError, EOFError, ValueError, KeyError, TypeError, BadZipFile) as error:
        raise InputError(f"the run in {folder} is damaged: {error}") from error
    if model is not None:
        return results, as_model(model), scenario
    return results, _stored_model(folder, stored["model"], scenario, trust), scenario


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
    exported = None
    if "exported/bytes" in arrays:
        exported = list(
            map(bytes, np.split(arrays["exported/bytes"], np.cumsum(arrays["exported/sizes"])[:-1]))
        )
    return Results(
        stored["summary"],
        ids,
        columns,
        {name: array for name, array in arrays.items() if "/" not in name},
        graph,
        pd.read_csv(folder / "history.csv", engine="pyarrow"),
        Encoding.from_dict(stored["encoding"]),
        Schema.from_dict(stored["schema"]),
        None if stored["attributes"] is None else pd.DataFrame(stored["attributes"]),
        exported,
    )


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
