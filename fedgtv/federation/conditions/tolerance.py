"""Which solvers may run under simulated conditions."""

from fedgtv.errors import InputError
from fedgtv.models.base import Learner
from fedgtv.solvers.asynchronous import Asynchronous, AsynchronousTraining
from fedgtv.solvers.base import Solver
from fedgtv.solvers.choice import choose_solver, solver_name
from fedgtv.solvers.penalties import Penalty, is_squared
from fedgtv.solvers.refit import Refit


def tolerant_solver(wanted: Solver | None, learner: Learner, penalty: Penalty) -> Solver:
    """`wanted` if it suits the model, the penalty and a faulty network, or for None one that does."""
    if wanted is None:
        wanted = (Asynchronous if learner.convex else AsynchronousTraining if learner.parametric else Refit)()
    solver = choose_solver(wanted, learner, penalty)
    if not learner.parametric and "refit" in solver.needs:
        if not is_squared(penalty):
            raise InputError(
                "under conditions, models coupled through predictions take only the squared penalty"
            )
    elif not solver.tolerant:
        raise InputError(
            f"the solver {solver_name(solver)!r} needs every message whole and on time, so it cannot run "
            "under conditions; use solver='auto'"
        )
    return solver
