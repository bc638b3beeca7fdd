"""Kills components at seeded moments while workloads change, and checks what must hold throughout."""

import contextlib
import os
import random
import signal
import statistics
import threading
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from floorplan_core.names import TOPOLOGIES, WORKLOAD_LABEL, WORKLOADS
from testbed.api import ApiError, Object, is_ready
from testbed.cluster import Cluster
from testbed.controlplane import NAMESPACE
from testbed.shell import wait_for
from testbed.tenants import Tenant, overlaps, tenants

VICTIMS = ("operator", "prober", "deviceplugin", "kubelet", "apiserver")
# Needs two operators. It lasts for the rest of the round, and at least until the other has the Lease.
PAUSE = "paused leader"
LONG_ROUND = (PAUSE, "webhook", *VICTIMS, *VICTIMS[:-1])

_LONGEST_PAUSE_S = 4.0
_SAMPLE_PERIOD_S = 0.1


@dataclass
class Report:
    faults: Counter[str] = field(default_factory=Counter)
    changes: int = 0
    replicas_started: int = 0
    samples: int = 0
    woken_deposed: int = 0
    """Paused leaders that went on after the other operator had taken their Lease."""
    resizes: int = 0
    moves: int = 0
    rejected: set[str] = field(default_factory=set)
    """Pods that had run when a restarted kubelet refused to admit them again."""
    settle_s: list[float] = field(default_factory=list)
    """From each round's last fault until every ledger, pod, process and status agreed."""
    violations: set[str] = field(default_factory=set)

    def table(self) -> str:
        kinds = ", ".join(f"{victim} {count}" for victim, count in sorted(self.faults.items()))
        rows = {
            "Faults": f"{self.faults.total()}: {kinds}",
            "Changes to workloads": f"{self.changes}, which started {self.replicas_started} replicas",
            **(
                {"Running processes resized, and moved": f"{self.resizes}, {self.moves}"}
                if self.resizes
                else {}
            ),
            "Paused leaders that woke after losing their Lease": self.woken_deposed,
            "Pods that had run, and that a restarted kubelet rejected": len(self.rejected),
            "Samples of the running processes": f"{self.samples:,}",
            "Violations": "; ".join(sorted(self.violations)) or "None",
        }
        if times := self.settle_s:
            spread = f"median {statistics.median(times):.1f} s, longest {max(times):.1f} s"
            rows["Time to settle"] = f"{len(times)} rounds, {spread}"
        return "| Measure | Result |\n|---|---|\n" + "".join(f"| {a} | {b} |\n" for a, b in rows.items())


class FaultRun(ABC):
    """The seed fixes the order of faults and changes. What each one interrupts depends on timing."""

    def __init__(self, cluster: Cluster, seed: int, log: Callable[[str], None] = print) -> None:
        self._cluster, self._random, self._log = cluster, random.Random(seed), log
        self.report = Report()
        self._wanted: dict[str, int] = {}
        self._ever_wanted: Counter[str] = Counter()
        self._controllers: set[str] = set()
        self._seen: dict[str, Tenant] = {}
        self._paused: int | None = None
        self._on_their_gpus: set[str] = set()

    @abstractmethod
    def _begin(self) -> None:
        """Creates the workloads whose processes must last the whole run."""

    @abstractmethod
    def _alter(self) -> str:
        """Makes one step's changes, and says what they were."""

    @abstractmethod
    def _trouble(self, pods: list[Object], workloads: list[Object]) -> str | None:
        """Why these pods, which no gate holds, are not yet those that the changes call for."""

    @abstractmethod
    def _breaches(self, running: list[Tenant]) -> set[str]:
        """What is wrong with the SMs of these live processes."""

    def run(self, count: int, each_round: Sequence[str] = VICTIMS, patience_s: float = 240) -> Report:
        self._begin()
        wait_for(lambda: not self._unsettled(), "the steady workloads", timeout=patience_s)
        steady = tenants(self._cluster)
        with self._sampling():
            # Without a rest after each round, something is always down and hardly a replica starts.
            while left := count - self.report.faults.total():
                with contextlib.ExitStack() as round_ends:
                    for victim in self._random.sample(each_round, len(each_round))[:left]:
                        self._step(victim, round_ends)
                if not self._settle(patience_s):
                    break
        self.report.violations |= {f"{tenant.pod} was stopped" for tenant in steady if not tenant.alive}
        for name, started in Counter(tenant.workload for tenant in self._seen.values()).items():
            if started > self._ever_wanted[name]:
                self.report.violations.add(
                    f"{name} ran {started} pods for {self._ever_wanted[name]} replicas"
                )
        self.report.replicas_started = len(self._seen)
        return self.report

    def _step(self, victim: str, round_ends: contextlib.ExitStack) -> None:
        change = self._change()
        self.report.faults[victim] += 1
        if victim == PAUSE:
            done = f"paused {round_ends.enter_context(self._leader_paused())}"
        else:
            done = f"killed {self._kill(victim, self._random.choice(list(self._cluster.nodes)))}"
        self._log(f"{self.report.faults.total():3}  {change}, then {done}")

    def _change(self) -> str:
        change = self._alter()
        # Most kills land while the change is still being acted on.
        time.sleep(_LONGEST_PAUSE_S * self._random.random() ** 2)
        return change

    @contextlib.contextmanager
    def _leader_paused(self) -> Iterator[str]:
        """It wakes with an outdated cache and a Lease that is another's, while a change is being acted on."""

        def stop() -> tuple[str, int] | None:
            leader = self._leader()
            for node in self._cluster.nodes.values():
                for pid in node.pod_processes("floorplan_operator\0"):
                    with contextlib.suppress(OSError):
                        if f"HOSTNAME={leader}\0" in Path(f"/proc/{pid}/environ").read_text():
                            os.kill(pid, signal.SIGSTOP)
                            return str(leader), pid
            return None

        leader, self._paused = wait_for(stop, "a running leader", timeout=180)
        pid = self._paused
        try:
            yield leader
            # Its liveness probe may end it first, and its next container then takes the Lease back.
            wait_for(
                lambda: self._leader() not in (None, leader) or not Path(f"/proc/{pid}").exists(),
                "the other operator to lead",
                timeout=180,
            )
            self._log(f"     {self._change()}, then woke {leader}")
            self.report.woken_deposed += self._leader() != leader and Path(f"/proc/{pid}").exists()
        finally:
            self._paused = None
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)

    def _leader(self) -> str | None:
        """The name of the pod that holds the Lease."""
        with contextlib.suppress(ApiError, httpx.HTTPError):
            if lease := self._cluster.get("leases", "floorplan-operator", NAMESPACE):
                return str(lease["spec"]["holderIdentity"]).rpartition("_")[0] or None
        return None

    def _scale(self, body: Object) -> None:
        """Create, scale or, for 0 replicas, delete. It waits for an API server that is still starting."""
        kind, name, replicas = body["kind"], body["metadata"]["name"], body["spec"]["replicas"]
        self._ever_wanted[name] += max(0, replicas - self._wanted.get(name, 0))
        self.report.changes += replicas != self._wanted.get(name, 0)
        self._cluster.wait_until_serving()
        # A controller is scaled to 0 and not deleted, since the garbage collector is minutes behind here.
        if name in self._controllers or (replicas and self._wanted.get(name)):
            self._cluster.patch(kind, name, {"spec": {"replicas": replicas}}, subresource="scale")
        elif kind != "InferenceWorkload":
            self._controllers.add(name)
            self._cluster.create(body)
        elif replicas:
            self._cluster.create(body)
        else:
            self._cluster.delete(WORKLOADS, name)
        self._wanted[name] = replicas

    def _kill(self, victim: str, node: str) -> str:
        if victim == "apiserver":
            self._cluster.processes["kube-apiserver"].restart()
            self._cluster.wait_until_serving()
            # These would wait ever longer before they watch again, and that would be most of each round.
            for name in ("kube-controller-manager", "kube-scheduler"):
                self._cluster.processes[name].restart()
            return "the API server"
        if victim == "kubelet":
            self._cluster.nodes[node].kubelet.restart()
            return f"the kubelet of {node}"

        def kill() -> str | None:
            module = "floorplan_operator.webhook" if victim == "webhook" else f"floorplan_{victim}"
            for name in sorted(self._cluster.nodes, key=node.__ne__) if "operator" in module else [node]:
                for pid in self._cluster.nodes[name].pod_processes(f"{module}\0"):
                    if pid != self._paused:
                        with contextlib.suppress(ProcessLookupError):
                            os.kill(pid, signal.SIGKILL)
                            return name
            return None

        return f"the {victim} on {wait_for(kill, f'a running {victim}', timeout=180)}"

    def _settle(self, patience_s: float) -> bool:
        start = time.monotonic()
        since = None
        waits: Counter[str] = Counter()
        # A killed pod still looks ready for a moment, so calm must last to count.
        while since is None or time.monotonic() < since + 5:
            if trouble := self._unsettled():
                since = None
                waits[trouble] += 1
                if time.monotonic() > start + patience_s:
                    self.report.violations.add(f"not settled after {patience_s:.0f} s: {trouble}")
                    return False
            elif since is None:
                since = time.monotonic()
            time.sleep(0.5)
        self.report.settle_s.append(since - start)
        self._count_rejections()
        cause = "".join(f"; longest wait: {trouble:.100}" for trouble, _ in waits.most_common(1))
        self._log(f"     settled after {since - start:.1f} s{cause}")
        return True

    def _count_rejections(self) -> None:
        for event in self._cluster.items("events", "default"):
            uid = event["involvedObject"].get("uid")
            ran = uid in self._seen and uid not in self.report.rejected
            if event["reason"] == "UnexpectedAdmissionError" and ran:
                self.report.rejected.add(uid)
                self._log(f"     the kubelet rejected {self._seen[uid].pod}: {event['message']}")

    def _unsettled(self) -> str | None:
        cluster = self._cluster
        try:
            deployed = cluster.is_deployed()
            gpus, workloads = cluster.items(TOPOLOGIES), cluster.items(WORKLOADS)
            pods = cluster.items("pods", "default")
        except (ApiError, httpx.HTTPError) as error:
            return f"the API server does not answer: {error}"
        # A controller's pod that a restarted kubelet has rejected holds nothing, and has been replaced.
        pods = [p for p in pods if p["status"]["phase"] != "Failed" or _owner(p) not in self._controllers]
        if not deployed:
            return "a component is not ready"
        for name in self._controllers:
            if sum(_owner(pod) == name for pod in pods) != self._wanted[name]:
                return f"Kubernetes' controller has not scaled {name}"
        pods = [pod for pod in pods if not pod["spec"].get("schedulingGates")]
        if any(not pod["status"].get("conditions") for pod in pods):
            return "Kubernetes' scheduler has not looked at a pod"
        ready = sum(is_ready(pod) and "deletionTimestamp" not in pod["metadata"] for pod in pods)
        reported = sum(each.get("status", {}).get("readyReplicas", 0) for each in workloads)
        reported += sum(_owner(pod) in self._controllers for pod in pods)
        if not len(pods) == ready == reported:
            return f"{len(pods)} pods, {ready} ready, {reported} reported ready"
        entries = [entry for gpu in gpus for entry in gpu["status"]["assignments"]]
        ledger = sorted((entry.get("podUID", ""), tuple(entry["sms"])) for entry in entries)
        held = sorted((t.pod_uid, t.assignment.sms if t.assignment else ()) for t in tenants(cluster))
        if ledger != held or {uid for uid, _ in held} != {pod["metadata"]["uid"] for pod in pods}:
            return f"the ledgers hold {ledger}, and the processes {held}"
        if surplus := Counter(map(_owner, pods)) - Counter(self._wanted):
            return f"too many pods: {dict(surplus)}"
        return self._trouble(pods, workloads)

    @contextlib.contextmanager
    def _sampling(self) -> Iterator[None]:
        stop = threading.Event()

        def sample() -> None:
            while not stop.wait(_SAMPLE_PERIOD_S):
                self.check(tenants(self._cluster))

        with ThreadPoolExecutor(1) as pool:
            sampler = pool.submit(sample)
            try:
                yield
            finally:
                stop.set()
            sampler.result()

    def check(self, running: list[Tenant]) -> None:
        """Compare one sample of the live processes with itself and with the samples before it."""
        self.report.samples += 1
        for tenant in running:
            if tenant.pid != self._seen.setdefault(tenant.pod_uid, tenant).pid:
                self.report.violations.add(f"{tenant.pod} was restarted")
        self.report.violations |= self._breaches(running)
        if unchecked := [tenant for tenant in running if tenant.pod_uid not in self._on_their_gpus]:
            with contextlib.suppress(ApiError, httpx.HTTPError):
                self._check_gpus(unchecked)

    def _check_gpus(self, running: list[Tenant]) -> None:
        listed = {
            (entry.get("podUID"), gpu["spec"]["node"], gpu["spec"]["uuid"])
            for gpu in self._cluster.items(TOPOLOGIES)
            for entry in gpu["status"]["assignments"]
        }
        for tenant in running:
            if (tenant.pod_uid, tenant.node, tenant.gpu_uuid) in listed:
                self._on_their_gpus.add(tenant.pod_uid)
            elif tenant.alive:
                self.report.violations.add(f"{tenant.pod} ran on a GPU whose ledger does not list it")


def held_twice(running: list[Tenant]) -> set[str]:
    return {f"{a.pod} and {b.pod} held the same SM" for a, b in overlaps(running)}


def _owner(pod: Object) -> str:
    labels = pod["metadata"]["labels"]
    return str(labels.get(WORKLOAD_LABEL) or labels["app"])
