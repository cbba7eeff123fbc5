"""Must-link and cannot-link pairs: checking them, and placing the nodes that they name."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.optimize import LinearConstraint, milp
from scipy.sparse.csgraph import connected_components

from fedgtv.clustering.groups import Groups
from fedgtv.clustering.quotas import PRICE_OF_IMBALANCE, margins, share_bounds
from fedgtv.errors import InputError

SEARCH_SECONDS = 30  # cannot-link pairs are graph colouring, which can take for ever
UNDER_ONE_MEMBER = 0.99


@dataclass(frozen=True)
class Links:
    nodes: np.ndarray  # the positions of the nodes that some pair names
    blocks: np.ndarray  # for each of them, its set of must-linked nodes
    apart: np.ndarray  # (p, 2) blocks that cannot share a cluster


def read_links(must_link: Any, cannot_link: Any, names: Sequence[Any], k: int) -> Links | None:
    """Turn pairs of `names` into blocks, and refuse a set that plainly contradicts itself."""
    if must_link is None and cannot_link is None:
        return None
    positions = {name: position for position, name in enumerate(names)}
    must, cannot = _pairs("must_link", must_link, positions), _pairs("cannot_link", cannot_link, positions)
    nodes = np.union1d(must, cannot)
    if len(nodes) == 0:
        return None
    together = sparse.coo_array((np.ones(len(must)), tuple(nodes.searchsorted(must).T)), (len(nodes),) * 2)
    n_blocks, blocks = connected_components(together, directed=False)
    apart = blocks[nodes.searchsorted(cannot)]
    for i, j in cannot[apart[:, 0] == apart[:, 1]][:1]:
        raise InputError(
            f"the links are infeasible: nodes {names[i]!r} and {names[j]!r} cannot link, "
            "but are the same node or joined by must-link pairs"
        )
    separable = len(names) - len(nodes) + n_blocks
    if separable < k:
        raise InputError(
            f"the links are infeasible: must-link pairs leave {separable} set(s) for {k} clusters"
        )
    return Links(nodes, blocks, np.unique(np.sort(apart, axis=1), axis=0))


def _pairs(option: str, pairs: Any, positions: dict[Any, int]) -> np.ndarray:
    if isinstance(pairs, list | tuple) and any(isinstance(pair, str) and pair in positions for pair in pairs):
        raise InputError(f"{option} must be a list of pairs of nodes, such as [{tuple(pairs[:2])!r}]")
    try:
        found = [(positions[i], positions[j]) for i, j in (() if pairs is None else pairs)]
    except KeyError as error:
        raise InputError(f"{option} names the node {error.args[0]!r}, which does not exist") from error
    except (TypeError, ValueError) as error:
        raise InputError(f"{option} must be a list of pairs of nodes") from error
    return np.array(found, dtype=np.intp).reshape(-1, 2)


def place(
    links: Links, costs: np.ndarray, groups: Groups, slack: float, min_size: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """The labels of the linked nodes, and a (k, h) table of counts for the others that goes with them.

    One integer program obeys every link, then keeps the balance if it can, then follows the (n, k) costs.
    Its variables are block-in-cluster indicators, the other nodes' counts, those counts' distance from
    what the costs prefer, and each cell's excess over its bounds.
    """
    k, h, b = costs.shape[1], len(groups.names), links.blocks.max() + 1
    contents, block_costs = np.zeros((b, h)), np.zeros((b, k))
    np.add.at(contents, (links.blocks, groups.codes[links.nodes]), 1)
    regrets = (costs - costs.min(axis=1, keepdims=True))[links.nodes]
    np.add.at(block_costs, links.blocks, regrets / (regrets.max() or 1.0))
    preferred = groups.table(costs.argmin(axis=1), k)
    np.subtract.at(preferred, (costs[links.nodes].argmin(axis=1), groups.codes[links.nodes]), 1)

    variables = sparse.eye_array(k * b + 3 * k * h, format="csr")
    chosen = variables[: k * b]
    free, moved, excess = (variables[k * b + i * k * h :][: k * h] for i in range(3))
    each_cluster = sparse.eye_array(k)
    per_cluster, per_group = margins(k, h)
    counts = sparse.kron(each_cluster, contents.T) @ chosen + free
    sizes = per_cluster @ counts
    low, high = (sparse.kron(each_cluster, s[:, None]) @ sizes for s in share_bounds(groups.sizes, slack))
    each_block = sparse.eye_array(b, format="csr")
    pairs = sparse.kron(each_cluster, each_block[links.apart[:, 0]] + each_block[links.apart[:, 1]])
    result = milp(
        block_costs.T.ravel() @ chosen + 0.5 * moved.sum(axis=0) + PRICE_OF_IMBALANCE * excess.sum(axis=0),
        constraints=[
            LinearConstraint(margins(k, b)[1] @ chosen, 1, 1),
            LinearConstraint(pairs @ chosen, ub=1),
            LinearConstraint(per_group @ free, preferred.sum(axis=0), preferred.sum(axis=0)),
            LinearConstraint(sizes, lb=min_size),
            LinearConstraint(free - moved, ub=preferred.ravel()),
            LinearConstraint(free + moved, lb=preferred.ravel()),
            LinearConstraint(counts - low + excess, lb=-UNDER_ONE_MEMBER),
            LinearConstraint(counts - high - excess, ub=UNDER_ONE_MEMBER),
        ],
        integrality=chosen.sum(axis=0) + free.sum(axis=0),
        options={"time_limit": SEARCH_SECONDS, "mip_rel_gap": 0.05},
    )
    if result.status == 2:
        unmet = (
            "keep every cannot-link pair apart" if min_size == 1 else f"obey them with min_size={min_size}"
        )
        raise InputError(f"the links are infeasible: {k} cluster(s) cannot {unmet}")
    if result.x is None:
        raise InputError(f"found no way to obey the links in {SEARCH_SECONDS} s; use fewer cannot-link pairs")
    labels = (chosen @ result.x).reshape(k, b).argmax(axis=0)[links.blocks]
    return labels, np.rint(free @ result.x).astype(np.intp).reshape(k, h)
