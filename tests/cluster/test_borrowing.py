"""A borrower on a real kubelet, seen from inside its container."""

import json
from pathlib import Path

import httpx
import pytest

from floorplan.activity import CONTAINER_ACTIVITY
from floorplan.assignment import CONTAINER_SLOT, read_assignment
from floorplan.loans import borrowed_groups
from testbed.shell import wait_for
from testbed.tenants import tenants, workload
from tests.core.command import floorplan
from tests.node.reporting import report

pytestmark = pytest.mark.cluster


def start(cluster, name, **partition):
    body = workload(name, replicas=1, sms=16)
    body["spec"]["partition"] |= partition
    body["spec"]["template"]["spec"]["nodeSelector"] = {"kubernetes.io/hostname": "node1"}
    cluster.create(body)
    return wait_for(lambda: next((t for t in tenants(cluster) if t.workload == name), None), name)


def test_a_borrower_yields_to_a_late_tenant_reports_its_work_and_is_resized_as_it_runs(cluster):
    chat = start(cluster, "chat", maxSMs="all")
    slot = Path(f"/proc/{chat.pid}/root{CONTAINER_SLOT}")
    alone = set(borrowed_groups(slot))
    late = start(cluster, "late")
    assert set(borrowed_groups(slot)) == alone - set(late.assignment.groups) != alone

    def shown():
        result = floorplan("show", "node1", "-o", "json", "--kubeconfig", cluster.kubeconfig)
        return {tenant["workload"]: tenant for tenant in json.loads(result.out)["gpus"][0]["tenants"]}

    wait_for(lambda: "seconds" in shown()["chat"], "the prober to see the borrower")
    report(Path(f"/proc/{chat.pid}/root{CONTAINER_ACTIVITY.parent}"), 1, {min(borrowed_groups(slot)): 1})
    wait_for(lambda: shown()["chat"].get("borrowedSMSeconds") == 8, "its figures")
    assert "busySeconds" not in shown()["late"]
    page = httpx.get(cluster.url(cluster.component("operator")[0], 8080), trust_env=False, timeout=30)
    assert "<td>8 SM-s</td>" in page.text

    cluster.patch("inferenceworkloads", "chat", {"spec": {"partition": {"sms": 32}}})
    wait_for(lambda: len(read_assignment(slot).sms) == 32, "the resize", timeout=30)
    assert not set(borrowed_groups(slot)) & {*read_assignment(slot).groups, *late.assignment.groups}
    assert chat.alive
