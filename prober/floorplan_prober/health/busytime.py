"""How long a pod has kept its GPU busy, estimated for one whose library does not say.

Under MPS the driver credits every client's work to the server. So a pod has a figure only while all work on
its GPU is its own.
"""

import time
from collections.abc import Callable, Collection

from floorplan_prober.gpus import Usage
from floorplan_prober.health.occupants import Occupants


class BusyTime:
    """For one GPU."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._at = clock, clock()
        self._seconds: dict[str, float] = {}

    def sample(self, tenants: Collection[str], usage: Usage, occupants: Occupants) -> dict[str, float]:
        """By pod UID, the busy seconds since it was left alone. A sample stands for all since the last."""
        before, self._at = self._at, self._clock()
        if len(tenants) != 1 or occupants.foreign or usage.utilization is None:
            self._seconds = {}
        else:
            (uid,) = tenants
            more = usage.utilization * (self._at - before)
            self._seconds = {uid: self._seconds[uid] + more if uid in self._seconds else 0.0}
        return self._seconds
