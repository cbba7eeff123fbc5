"""Measurements that ride on an earlier round trip, and are kept until they are asked for."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from fedgtv.arrays import Array
from fedgtv.federation.calls import Traffic, call
from fedgtv.federation.coordinator import Federation
from fedgtv.federation.handles import Models
from fedgtv.federation.operation import Apply, Operation, fields_of, operation_name
from fedgtv.federation.replies import Reply
from fedgtv.federation.scope import Scope


@dataclass
class EarlyMeasurements:
    """One is used only if its models have not changed and no node was lost since."""

    _kept: list[tuple[Any, tuple[Reply, Traffic]]] = field(default_factory=list)

    @contextmanager
    def riding(
        self,
        federation: Federation,
        operations: Sequence[Operation],
        scope: Scope,
        models: Models,
        among: Array,
    ) -> Iterator[None]:
        """Have `operations`, whose fields hold no arrays, ride on the block's round trip with all nodes."""
        operations = operations if among.all() else ()  # a rider is the same for every node
        for operation in operations:
            fields = fields_of(operation, len(among))
            federation.prefetch(Apply(operation_name(type(operation)), fields, scope, models.key, None, None))
        yield
        for operation in operations:
            result = call(federation, operation, scope, models.key, among, None)
            self._kept.append((_key(federation, operation, scope, models), result))

    def take(
        self, federation: Federation, operation: Operation, scope: Scope, models: Models
    ) -> tuple[Reply, Traffic] | None:
        for place, (key, _) in enumerate(self._kept):
            if key == _key(federation, operation, scope, models):
                return self._kept.pop(place)[1]
        return None


def _key(federation: Federation, operation: Operation, scope: Scope, models: Models) -> tuple[Any, ...]:
    return models.key, models.changes, len(federation.lost), scope, operation
