import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.core.builders import H100, ask, carve_all, gpu, workload
from tests.core.command import floorplan

ROOT = Path(__file__).parents[2]
CHIPS = ROOT / "core/floorplan_core/files/chips"


@pytest.fixture
def write(tmp_path):
    def write(*objects, name="input.yaml"):
        (tmp_path / name).write_text(yaml.safe_dump_all(objects))
        return tmp_path / name

    return write


def planned(*arguments):
    result = floorplan("plan", *arguments, "-o", "json")
    return result.code, json.loads(result.out)


def test_the_examples_fit_on_the_recorded_chips():
    result = floorplan("plan", "-f", CHIPS, ROOT / "examples", "--map")
    assert result.code == 0
    assert "default/chat 0 node-a-gpu0 40 16/24 24Gi new" in result.lines
    assert "7 placed and 0 waiting, on 3 GPUs (3 recorded)." in result.lines
    assert "A default/chat replica 1 40 SMs (16/24) 24Gi Bandwidth" in result.lines


def test_the_json_has_exactly_the_documented_fields(write):
    small = workload("small", namespace="team", partition={"sms": 2, "clusterSize": 2})
    path = write(small, workload("big", partition={"sms": 200}), workload("none", replicas=0))
    code, plan = planned("-f", CHIPS / "h100-a.yaml", "-f", path)
    message = "needs 200 SMs; the best GPU, node-a-gpu0, has only 132 in all"
    assert code == 1
    assert plan == {
        "assignments": [
            {"workload": "small", "namespace": "team", "replica": 0, "gpu": "node-a-gpu0", "sms": [122, 123]}
        ],
        "pending": [
            {
                "workload": "big",
                "namespace": "default",
                "replica": 0,
                "reason": "InsufficientSMs",
                "message": message,
            }
        ],
    }


def test_workloads_are_placed_in_file_order_however_the_files_are_named(write):
    z, y, x = (write(workload(name, partition={"sms": 56}), name=f"{name}.yaml") for name in "zyx")
    _, plan = planned("-f", z, y, f"--filename={x}", "--recorded", "h100-a")
    assert [[item["workload"] for item in items] for items in plan.values()] == [["z", "y"], ["x"]]


def test_waiting_replicas_share_one_line_that_says_what_would_help(write):
    result = floorplan("plan", "-f", write(workload(replicas=6)), "--recorded", "h100-a")
    (line,) = (line for line in result.lines if "wait:" in line)
    assert result.code == 1
    assert line.startswith("default/chat: replicas 3-5 wait: InsufficientSMs: needs 32 SMs")
    assert line.endswith("it would fit with clusterSize: 2")


def test_with_no_gpu_everything_waits_and_it_says_where_to_get_one(write):
    result = floorplan("plan", "-f", write(workload()))
    assert result.code == 1
    assert "NoGPUs" in result.out
    assert "--recorded h100-a" in result.out


def test_an_empty_file_beside_others_is_pointed_out(write):
    result = floorplan("plan", "-f", CHIPS, write(name="export.yaml"))
    assert result.code == 0
    assert "export.yaml: warning: the file holds no object" in result.err


def test_a_failed_export_does_not_pass_for_a_plan_that_fits(write):
    result = floorplan("plan", "-f", write(), "--recorded", "h100-a")
    assert (result.code, result.out) == (2, "")
    assert "found no GPUTopology or InferenceWorkload" in result.err


def running(name, *requests):
    """A GPU whose ledger's shares are not the ones that a fresh placement would choose."""
    return gpu("a", H100, carve_all(H100, ask(24), *requests)[1:], workload=name)


def test_other_workloads_in_a_ledger_keep_their_sms(write):
    busy = running("other", ask(64))
    _, plan = planned(
        "-f", write({"apiVersion": "v1", "kind": "List", "items": [busy.wire()]}, workload(replicas=2))
    )
    assert (len(plan["assignments"]), len(plan["pending"])) == (1, 1)
    assert set(plan["assignments"][0]["sms"]).isdisjoint(busy.ledger[0].sms)


@pytest.mark.parametrize("replicas", [1, 2, 3])
def test_running_replicas_stay_where_they_are(write, replicas):
    busy = running("chat", *[ask(32, memory="8Gi")] * 2)
    code, plan = planned("-f", write(busy.wire(), workload(replicas=replicas)))
    assert (code, len(plan["assignments"])) == (0, replicas)
    assert [item["sms"] for item in plan["assignments"]][:2] == [entry.sms for entry in busy.ledger][
        :replicas
    ]


def test_a_workload_that_has_changed_is_planned_as_it_would_be_after_its_rollout(write):
    code, plan = planned("-f", write(running("chat", ask(64)).wire(), workload(partition={"sms": 96})))
    assert (code, [len(item["sms"]) for item in plan["assignments"]]) == (0, [96])


@pytest.mark.parametrize(
    ("partition", "ending"),
    [
        ({"sms": 32, "maxSMs": "all"}, "32 16/16 8Gi running"),
        ({"sms": 48, "maxSMs": "all"}, "48 24/24 8Gi resized"),
        ({"sms": 16, "maxSMs": "all"}, "16 8/8 8Gi new"),
        ({"sms": 32, "maxSMs": "all", "lend": "Always"}, "32 16/16 8Gi new"),
        ({"sms": 32}, "32 16/16 8Gi new"),
    ],
)
def test_a_replica_that_borrows_keeps_its_pod_where_the_operator_would_resize_it(write, partition, ending):
    busy = running("chat", ask(32, memory="8Gi", max_sms="all"))
    result = floorplan("plan", "-f", write(busy.wire(), workload(partition=partition)))
    assert result.lines[1] == f"default/chat 0 a {ending}"


def test_a_plan_moves_borrowers_to_make_room_but_not_pinned_ones(write):
    busy = gpu("a", H100, carve_all(H100, ask(12, 2), ask(4, 2, "8Gi", max_sms="all"))[1:], workload="chat")
    chat = workload(partition={"sms": 4, "clusterSize": 2, "maxSMs": "all"})
    big = workload("big", partition={"sms": 120})
    assert floorplan("plan", "-f", write(busy.wire(), chat, big)).lines[1].endswith("moved")
    _, plan = planned("-f", write(busy.wire(), chat, big))
    assert len({sm for item in plan["assignments"] for sm in item["sms"]}) == 124
    pinned = {**busy.wire(), "spec": busy.spec.wire() | {"pinned": ["id0"]}}
    assert planned("-f", write(pinned, chat, big))[0] == 1


def with_spec(**fields):
    body = gpu("a").wire()
    return {**body, "spec": body["spec"] | fields}


def with_metadata(**fields):
    return {**workload(), "metadata": {"name": "chat", **fields}}


def overlapping():
    body = running("other", ask(8)).wire()
    body["status"]["assignments"] *= 2
    return body


@pytest.mark.parametrize(
    ("objects", "words"),
    [
        ([workload(partition={"memory": "16GB"})], "InferenceWorkload chat: spec.partition.memory: '16GB'"),
        ([workload(replica=2)], "spec.replica: unknown field (did you mean replicas?)"),
        ([workload(gpu_selector={})], "spec.gpu_selector: unknown field (did you mean gpuSelector?)"),
        ([with_spec(memoryBytes="85520809984")], "spec.memoryBytes: should be a valid integer"),
        ([with_spec(memoryBytes=True)], "spec.memoryBytes: should be a valid integer"),
        ([with_metadata(namepsace="a")], "metadata.namepsace: unknown field (did you mean namespace?)"),
        ([with_metadata(labels={"gpu": "NVIDIA H100"})], "metadata.labels.gpu: should be at most 63 letters"),
        ([with_metadata(annotations={"port": 80})], "metadata.annotations.port: should be a valid string"),
        ([{**workload(), "spec": []}], "spec: should be a mapping"),
        ([{**workload(), "metadata": {}}], "object 1: metadata: name is required"),
        (
            [{**workload(), "apiVersion": "floorplan.dev/v1"}],
            "apiVersion: should be 'floorplan.dev/v1alpha1'",
        ),
        ([{**workload(), "kind": "InferenceWorkloads"}], "kind: should be GPUTopology or InferenceWorkload"),
        ([{"spec": {}}], "object 1: kind: required"),
        ([workload(), workload()], "metadata.name: already used in"),
        ([gpu("a").wire(), gpu("a").wire()], "GPUTopology a: metadata.name: already used in"),
        ([overlapping()], "is held twice"),
        ([workload(f"w{n}", replicas=10_000) for n in range(11)], "more than the limit of 100,000"),
        ([], "found no GPUTopology or InferenceWorkload"),
    ],
)
def test_bad_input_exits_2_naming_the_file_and_field(write, objects, words):
    path = write(*objects)
    result = floorplan("plan", "-f", path)
    assert (result.code, result.out) == (2, "")
    assert result.err.startswith(f"floorplan: {path}: ")
    assert words in result.err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "-f FILE"),
        (["-f", "absent.yaml"], "absent.yaml: No such file"),
        (["-f", CHIPS, "--maps"], "no such option: --maps"),
        (["-f", CHIPS, "--map", "-o", "json"], "cannot be combined"),
        (["-f", CHIPS, "--recorded", "h300"], "h100-a, h100-b, h200-a"),
    ],
)
def test_bad_arguments_exit_2_with_the_cause(arguments, words):
    result = floorplan("plan", *arguments)
    assert result.code == 2
    assert words in result.err


def test_standard_input_gives_the_same_plan_in_any_process():
    command = [Path(sys.executable).with_name("floorplan"), "plan", "-f", CHIPS, "-f", "-", "-o", "json"]
    text = "\n---\n".join(path.read_text() for path in sorted((ROOT / "examples").glob("*.yaml")))
    for seed in "12":
        done = subprocess.run(
            command, input=text, capture_output=True, text=True, env={"PYTHONHASHSEED": seed}
        )
        assert (done.returncode, json.loads(done.stdout)) == planned("-f", CHIPS, ROOT / "examples")
