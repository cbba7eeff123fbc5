"""Telling nodes which clients they host, and moving clients between them."""

from itertools import count

import numpy as np
from scipy import sparse

from fedgtv.data import Encoding
from fedgtv.federation.coordinator import Federation
from fedgtv.federation.handles import Handles
from fedgtv.federation.placement import place
from fedgtv.federation.requests import SetUp
from fedgtv.models.base import Schema

_versions = count()


def brief_nodes(federation: Federation, encoding: Encoding, schema: Schema) -> None:
    counts, described, version = federation.roster.counts, encoding.to_dict(), next(_versions)
    federation.tell(
        lambda node: SetUp(
            described, vars(schema), federation.members[node], counts.mean(), len(counts), version
        )
    )


def rehost(handles: Handles, graph: sparse.csr_array | None, encoding: Encoding, schema: Schema) -> None:
    """Place the clients for `graph`, or as at first. Their models move with them."""
    federation, n = handles.federation, len(handles.federation.roster.ids)
    if not federation.movable or len(federation.lost) or len(federation.members) in (1, n):
        return
    parts = place(sparse.csr_array((n, n)) if graph is None else graph, len(federation.members))
    if all(map(np.array_equal, parts, federation.members.values())):
        return
    moving = handles.changed
    dumps = handles.dump(moving)
    if not len(federation.lost):
        federation.members = dict(zip(federation.members, parts, strict=True))
        brief_nodes(federation, encoding, schema)
        for models, dump in zip(moving, dumps, strict=True):
            handles.load(models, dump)
