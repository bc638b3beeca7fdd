"""Ends a wait as soon as a pod that it depends on has failed, with that pod's own account."""

import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import TypeVar

from testbed.api import Object
from testbed.controlplane import NAMESPACE, ControlPlane
from testbed.shell import CommandError, wait_for

T = TypeVar("T")

OWN_PODS = "app.kubernetes.io/component"
TENANTS = "floorplan.dev/role"

# Tests stop containers with SIGKILL and SIGTERM.
_EXPECTED_EXITS = (0, 137, 143)
# Floorplan's own pods may start before what they need, and are started again.
_OWN_RESTARTS = 3
# Images are on the node already. A longer wait allows a quarter of itself.
_STARTS_WITHIN_S = 60


def _failure(pod: Object, starts_within_s: float) -> str | None:
    if pod["metadata"].get("deletionTimestamp"):
        return None
    status = pod["status"]
    for container in status.get("containerStatuses", []):
        if pod["metadata"]["namespace"] == NAMESPACE and container["restartCount"] < _OWN_RESTARTS:
            continue
        for state in (container["state"], container["lastState"]):
            if (ended := state.get("terminated")) and ended["exitCode"] not in _EXPECTED_EXITS:
                return f"ended with {ended['exitCode']} {ended.get('message', '')}"
    age = time.time() - datetime.fromisoformat(pod["metadata"]["creationTimestamp"]).timestamp()
    if status["phase"] == "Pending" and age > starts_within_s:
        return f"has not started: {status.get('containerStatuses') or status.get('conditions')}"
    return None


def wait_on_pods(
    cluster: ControlPlane, labels: str, check: Callable[[], T | None], what: str, timeout: float = 90
) -> T:
    """`wait_for`, while no pod with these labels has failed."""

    def watched() -> T | None:
        if result := check():
            return result
        for pod in cluster.items("pods", labels=labels):
            if reason := _failure(pod, max(_STARTS_WITHIN_S, timeout / 4)):
                raise RuntimeError(
                    f"waiting for {what}: {pod['metadata']['name']} {reason}\n{_log(cluster, pod)}"
                )
        return None

    return wait_for(watched, what, timeout)


def _log(cluster: ControlPlane, pod: Object) -> str:
    """A pod that never started has only its events."""
    name, namespace = pod["metadata"]["name"], ["--namespace", pod["metadata"]["namespace"]]
    for which in (["--previous"], []):
        with suppress(CommandError):
            if printed := cluster.kubectl("logs", "--tail=200", *which, *namespace, name):
                return printed
    return cluster.kubectl("events", f"--for=pod/{name}", *namespace)
