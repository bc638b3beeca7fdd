"""From `helm install` to running replicas, on two real kubelets. Only the GPUs are recorded."""

import itertools
from dataclasses import replace

import pytest

from floorplan_core.api.fingerprint import fingerprint
from floorplan_core.files.recorded import load_recorded
from testbed.api import is_ready
from testbed.images import image_name
from testbed.runs.faults.resizing import ResizingRun
from testbed.runs.faults.run import VICTIMS
from testbed.runs.faults.scaling import ScalingRun
from testbed.shell import wait_for
from testbed.tenants import overlaps, tenants, workload

pytestmark = pytest.mark.cluster


def until_ready(cluster, name, namespace="default"):
    wait_for(lambda: is_ready(cluster.get("inferenceworkloads", name, namespace)), name, timeout=180)

    def running():
        wanted = cluster.get("inferenceworkloads", name, namespace)["spec"]["replicas"]
        found = [tenant for tenant in tenants(cluster) if tenant.workload == name]
        return found if len(found) == wanted else None

    return wait_for(running, f"the processes of {name}")


def ledger(cluster):
    return {
        entry["pod"]: (gpu["spec"]["uuid"], tuple(entry["sms"]))
        for gpu in cluster.items("gputopologies")
        for entry in gpu["status"]["assignments"]
    }


def floorplan_labels(cluster, node):
    labels = cluster.get("nodes", node)["metadata"]["labels"]
    return {key: value for key, value in labels.items() if key.startswith("floorplan.dev/")}


def test_each_node_gets_a_topology_and_labels_that_say_it_is_recorded(cluster):
    expected = fingerprint(load_recorded("h100-a").spec)
    for node in cluster.nodes:
        spec = cluster.get("gputopologies", f"{node}-gpu0")["spec"]
        assert (spec["node"], spec["source"], spec["fingerprint"]) == (node, "Recorded", expected)
        labels = floorplan_labels(cluster, node)
        assert labels["floorplan.dev/gpu-0.fingerprint"] == expected
        assert labels["floorplan.dev/gpu.source"] == "Recorded"


def test_the_components_start_without_a_restart_and_the_operator_without_a_warning(cluster):
    for pod in cluster.items("pods", "floorplan-system"):
        assert pod["status"]["containerStatuses"][0]["restartCount"] == 0, pod["metadata"]["name"]
    assert "WARNING" not in cluster.kubectl("-n", "floorplan-system", "logs", "deployment/floorplan-operator")


def test_ten_replicas_start_at_once_on_their_own_sms_and_scaling_down_frees_them(cluster):
    cluster.create(workload("many", replicas=10, sms=24))
    running = until_ready(cluster, "many")
    assert [len(tenant.assignment.sms) for tenant in running] == [24] * 10
    assert overlaps(running) == []
    assert all(tenant.assignment.owner == tenant.pod_uid for tenant in running)
    assert {t.pod: (t.assignment.gpu_uuid, t.assignment.sms) for t in running} == ledger(cluster)
    for pod in cluster.items("pods", "default"):
        assert pod["status"]["containerStatuses"][0]["restartCount"] == 0

    cluster.create(workload("late", replicas=1, sms=24))

    def refusal():
        conditions = cluster.get("inferenceworkloads", "late").get("status", {}).get("conditions", [])
        return next((c for c in conditions if c["type"] == "Placed" and c["status"] == "False"), None)

    assert wait_for(refusal, "the workload to wait")["reason"] == "InsufficientSMs"

    cluster.kubectl("scale", "inferenceworkload", "many", "--replicas=9")
    (late,) = until_ready(cluster, "late")
    (stopped,) = [tenant for tenant in running if not tenant.alive]
    assert (late.node, late.assignment.sms) == (stopped.node, stopped.assignment.sms)


def test_a_restricted_non_root_tenant_has_the_library_loaded_and_is_not_disturbed_by_it(cluster):
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    cluster.create(
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "strict", "labels": labels}}
    )
    body = workload("glibc", replicas=1, sms=8, image=image_name("node"))
    containers = body["spec"]["template"]["spec"]["containers"]
    containers[0]["env"].append({"name": "LD_PRELOAD", "value": "libutil.so.1"})
    containers.append({**containers[0], "name": "sidecar", "command": ["sleep", "3600"]})
    body["spec"]["partition"]["container"] = "main"
    cluster.create(body, "strict")
    (tenant,) = until_ready(cluster, "glibc", "strict")

    def inside(*command, container="main"):
        return cluster.kubectl("-n", "strict", "exec", tenant.pod, "-c", container, "--", *command)

    assert inside("id", "-u") == "12345\n"
    library = inside("cat", "/etc/ld.so.preload").strip()
    assert library.endswith("/libfloorplan.so")
    assert library in inside("env", "--ignore-environment", "/bin/cat", "/proc/self/maps")
    assert "libutil.so.1" in inside("cat", "/proc/self/maps")
    # Python loads its extension modules through dlsym, which the library wraps.
    assert inside("sh", "-c", "python -c 'import numpy; print(numpy.arange(4).sum())' 2>&1") == "6\n"
    assert "--json" in inside("python", "/run/floorplan/verify.pyz", "--help")
    assert "libfloorplan" not in inside("cat", "/proc/self/maps", container="sidecar")


def test_the_operator_runs_as_a_user_from_an_image_with_no_pytorch(cluster):
    (operator,) = cluster.component("operator")
    code = "import importlib.util, os; print(os.getuid(), importlib.util.find_spec('torch'))"
    name = operator["metadata"]["name"]
    assert (
        cluster.kubectl("-n", "floorplan-system", "exec", name, "--", "python", "-c", code) == "65532 None\n"
    )


def test_killing_each_component_under_load_moves_leaks_and_restarts_nothing(cluster):
    report = ScalingRun(cluster, seed=1).run(2 * len(VICTIMS))
    assert report.violations == set()
    assert report.faults == dict.fromkeys(VICTIMS, 2)
    assert report.replicas_started > 4


def test_the_fault_run_notices_an_sm_held_twice_a_restarted_replica_and_a_wrong_gpu(cluster):
    run = ScalingRun(cluster, seed=1)
    cluster.create(workload("trio", replicas=3, sms=8))
    running = until_ready(cluster, "trio")
    run.check(running)
    assert run.report.violations == set()

    first, second = next((a, b) for a, b in itertools.combinations(running, 2) if a.node == b.node)
    cluster.kill(cluster.get("pods", first.pod))
    wait_for(lambda: [t for t in tenants(cluster) if t.pod == first.pod and t.pid != first.pid], "a restart")
    run.check([replace(t, assignment=first.assignment) if t == second else t for t in tenants(cluster)])
    assert {f"{first.pod} was restarted"} < run.report.violations
    assert any("held the same SM" in violation for violation in run.report.violations)
    run.check([replace(second, pod_uid="new", gpu_uuid="GPU-other")])
    assert f"{second.pod} ran on a GPU whose ledger does not list it" in run.report.violations


def test_killing_each_component_during_resizes_restarts_no_borrower_and_lends_no_kept_sm(cluster):
    run = ResizingRun(cluster, seed=1)
    assert run.run(len(VICTIMS)).violations == set()
    assert run.report.resizes > 0

    running = {tenant.workload: tenant for tenant in tenants(cluster)}
    chat, batch = running["chat-node1"], running["batch-node1"]
    intruder = replace(batch, borrowed=chat.assignment.groups[:1])
    for sample in ([chat, intruder], [chat, batch], [chat, intruder]):
        run.check(sample)
    assert run.report.violations == set()
    run.check([chat, intruder])
    assert run.report.violations == {f"{batch.pod} could borrow an SM that {chat.pod} does not lend"}
