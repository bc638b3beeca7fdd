"""What was learnt lately of one workload's pods, and how long it waits. A restart forgets it, harmlessly."""

import math
from dataclasses import dataclass, field

from floorplan_operator.cache.workloads import Cause, Workload
from floorplan_operator.clients.volumes import Volumes
from floorplan_operator.front.needs import PodNeeds

LONGEST_BACKOFF_S = 30.0
# A node is shunned for at most this many times the scheduler's patience.
MOST_NODE_PENALTY = 8
FORGIVEN_AFTER_S = 600.0


@dataclass(frozen=True, slots=True)
class Wait:
    """Why a workload has fewer replicas than it wants."""

    cause: Cause
    passing: bool = False
    """Whether it will end with nobody doing anything."""
    rollout: Cause | None = None
    """What it means for a rollout under way, if that needs other words."""
    for_capacity: bool = False
    """Whether more GPUs, or fewer tenants, could end it."""


@dataclass(slots=True)
class Backoff:
    subject: tuple[str, str | None]
    """The workload's UID and revision. A change of either is a fresh start."""
    cause: Cause | None = None
    until: float = 0.0
    """No pod is made before this time."""
    strikes: int = 0
    nodes: dict[str, tuple[float, int]] = field(default_factory=dict)
    """Nodes where a pod got nowhere: until when each is shunned, and how often that happened."""
    node_cause: Cause | None = None
    """Why the scheduler did not bind a pod. It stands until all are bound."""
    settled_for: object = None
    """What else of the workload its settled pods were judged by."""
    recalled: Workload | None = None
    """The earlier revision that these pods are of, once it has been read from the history."""
    history_due: float = 0.0
    """When the history may next be tried, after a failure."""
    podless_since: float | None = None
    """Since when the Job of these pods has had none."""
    gave_way: bool = False
    """Whether an old replica that served nothing was stopped to make room for a new one."""
    needs: PodNeeds | None = None
    admitted_at: float = -math.inf
    """When `needs` was last taken from a pod that had been through admission."""
    volumes: Volumes = field(default_factory=Volumes)
    volumes_at: float = -math.inf
    lists_replicas: bool = True
    """False once the workload has proved too large to store with `status.assignments`."""
    reported_at: float = -math.inf
    victimless_at: float = -math.inf
    """When a search for victims last found none, and whether a disruption budget was in its way."""
    budget_in_the_way: bool = False
    undrained: set[str] = field(default_factory=set)
    """UIDs of pods that have had their event about a refused eviction."""
    unresized: set[str] = field(default_factory=set)
    """Ids of entries that have had their event about not being resized in place."""
    announced: set[Cause] = field(default_factory=set)
    """Findings that have had their event."""

    def back_off(self, cause: Cause, now: float) -> None:
        """Failures within one wait count once, so that a reboot's many failed pods are one strike."""
        if now >= self.until:
            self.strikes = 1 if now - self.until > FORGIVEN_AFTER_S else self.strikes + 1
            self.until = now + min(2.0 ** min(self.strikes - 1, 10), LONGEST_BACKOFF_S)
        self.cause = cause

    def shun(self, node: str, cause: Cause, base_s: float, now: float) -> None:
        """Keep off the node for a time that doubles. After that it is still tried last."""
        until, count = self.nodes.get(node, (now, 0))
        if now >= until:
            count = 0 if now - until > FORGIVEN_AFTER_S else count
            self.nodes[node] = now + base_s * min(2**count, MOST_NODE_PENALTY), count + 1
        if base_s:
            self.node_cause = cause

    def doubted(self, now: float) -> dict[str, float]:
        """The nodes to try last, each with the time before which it is not tried at all."""
        return {node: until for node, (until, _) in self.nodes.items() if now - until < FORGIVEN_AFTER_S}
