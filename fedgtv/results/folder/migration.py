"""Taking up what format version 1 stored."""

import json
from pathlib import Path
from typing import Any

from fedgtv.federation.checkpoints import Checkpoints
from fedgtv.federation.rounds import WARM_START
from fedgtv.results.folder import FORMAT_VERSION
from fedgtv.results.folder.claim import IDENTITY, write_identity


def migrate_summary(summary: dict[str, Any]) -> dict[str, Any]:
    """The main method was always GTVMin."""
    return summary if "method" in summary else {"method": "gtvmin", **summary}


def migrate_checkpoints(folder: Path) -> list[str]:
    """Turn a version 1 solve into a warm start, drop the stages of its search, and return a note."""
    identity, checkpoints = json.loads((folder / IDENTITY).read_bytes()), Checkpoints(folder)
    if identity["format_version"] < FORMAT_VERSION:
        options, solve = identity["options"], checkpoints.load("final")
        graph = options["graph"]["name"] if isinstance(options["graph"], dict) else options["graph"]
        searched = graph == "learned" or not isinstance(options["alpha"], int | float)
        if solve and not searched:
            nodes = [{"parameters": state["w"], "personal": state["private"]} for state in solve["states"]]
            checkpoints.save(WARM_START, {"nodes": nodes, "rounds": solve["own"]["round"]})
        for path in folder.glob("*.npz"):
            if path.stem != WARM_START:
                path.unlink()
        start = checkpoints.load(WARM_START)
        what = "its search for the graph and alpha" if searched else "its solve"
        outcome = (
            f"went on from the models of its round {start['rounds']:,}" if start else f"started {what} again"
        )
        identity |= {
            "format_version": FORMAT_VERSION,
            "notes": [f"Resumed a run of an earlier fedgtv, and {outcome}."],
        }
        write_identity(folder / IDENTITY, identity)
    return list(identity.get("notes", ()))
