"""The coordinator's whole job on any runtime: claim the folder, run the pipeline, save the run."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from fedgtv.checkpoints import Checkpoints
from fedgtv.descriptions import describe_options
from fedgtv.federation.coordinator import Federation
from fedgtv.models.choice import describe_model, model_for
from fedgtv.options import Plan
from fedgtv.pipeline.main import coordinate
from fedgtv.run import Run
from fedgtv.scenario import Scenario
from fedgtv.storage.claim import claim, drop_checkpoints, forget_if_unstarted, open_checkpoints
from fedgtv.storage.writing import write_run


def conduct(
    federation: Federation,
    plan: Plan,
    fingerprint: Callable[[], str],
    scenario: Scenario | None = None,
    out: Path | None = None,
    resume: bool = False,
) -> Run:
    options: dict[str, Any] = describe_options(plan.options)
    with claim(out, resume) if out else nullcontext():
        if out:
            folder = open_checkpoints(out, fingerprint(), options)
            federation.ledger.checkpoints = Checkpoints(folder, plan.options.checkpoint_seconds)
        try:
            results = coordinate(federation, plan)
        except Exception:
            if out:
                forget_if_unstarted(out)
            raise
        model = plan.model or model_for(results.schema)
        if scenario and describe_model(model) is None:
            results.summary["scenario_folder"] = str(scenario.folder)
        resolved = options | ({"data": scenario.data} if scenario and scenario.data else {})
        if out:
            write_run(out, results, model, resolved)
            if results.summary["converged"]:
                drop_checkpoints(out)
    return Run(results, model, resolved, plan)
