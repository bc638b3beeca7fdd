"""What a plain pod asks for, and the whole GPUs that it gets. The links between these GPUs are made up."""

from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from floorplan_core.api.partition import Partition
from floorplan_core.api.pod import idle_annotations, owner_of, request_of, template_of
from floorplan_core.api.selector import LabelSelector
from floorplan_core.api.topology import Link
from floorplan_core.errors import FloorplanError
from floorplan_core.placement import Fleet, Shortfall, beyond_every_gpu
from tests.core.builders import H100, RECORDED, ask, carve_all, gpu

SMS, MEMORY, GPUS = (f"floorplan.dev/{name}" for name in ("sms", "memory", "gpus"))
BOTH = {SMS: 32, MEMORY: "16Gi"}
LIMITS = "spec.containers[0].resources.limits"


def pod(limits=BOTH, **annotations):
    annotations = {f"floorplan.dev/{key.replace('_', '-')}": value for key, value in annotations.items()}
    containers = [{"name": "main", "resources": {"limits": limits}}, {"name": "proxy"}]
    return {"metadata": {"annotations": annotations}, "spec": {"containers": containers}}


def test_limits_and_annotations_become_the_partition_of_the_container_that_has_them():
    settings = {"cluster_size": "2", "affinity": "OneSide", "profile": "Bandwidth", "memory_traffic": "Paced"}
    asked = request_of(
        pod({SMS: "30", MEMORY: "1.5Gi", "cpu": 1}, placement="Pack", gpu_selector="a=b", **settings)
    )
    assert asked.partition == Partition(
        sms=30, memory="1.5Gi", container="main", **settings | {"cluster_size": 2}
    )
    assert asked.placement == "Pack"
    assert [asked.gpu_selector.matches({"a": value}) for value in "bc"] == [True, False]


def test_a_limit_of_zero_asks_for_nothing_and_nvidias_counts_only_when_that_is_turned_on():
    assert request_of(pod({SMS: 0, MEMORY: "0", GPUS: 0})) is None
    assert request_of(pod({**BOTH, GPUS: 0})).partition.sms == 32
    assert request_of(pod({"nvidia.com/gpu": 2})) is None
    assert request_of(pod({"nvidia.com/gpu": 2}), nvidia_gpus=True).partition.gpus == 2


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (pod({SMS: 32}), f"{LIMITS}: {SMS} needs {MEMORY} beside it, such as 16Gi"),
        (pod({MEMORY: "1Gi"}), f"{LIMITS}: {MEMORY} needs {SMS} beside it, such as 32"),
        (pod({**BOTH, SMS: "500m"}), f"{LIMITS}[{SMS}]: should be a whole number from 1 up, not '500m'"),
        (pod({**BOTH, SMS: "2k"}), f"{LIMITS}[{SMS}]: should be a whole number from 1 to 1024"),
        (pod({**BOTH, SMS: "all"}), f"{GPUS}: 1 gives a whole GPU"),
        (pod({**BOTH, MEMORY: 16}), f"[{MEMORY}]: '16' is less than 1Mi; a number with no unit counts bytes"),
        (pod({**BOTH, MEMORY: "16GB"}), "write it like 16Gi"),
        (pod({"floorplan.dev/SM": 8, MEMORY: "1Gi"}), f"no such resource; did you mean {SMS}?"),
        (pod({GPUS: 1, SMS: 8}), f"takes whole GPUs, so leave {SMS} out"),
        (pod({GPUS: 17}), f"{LIMITS}[{GPUS}]: should be less than or equal to 16"),
        (pod(max_sms="4"), "metadata.annotations[floorplan.dev/max-sms]: should be at least sms"),
        (
            pod({"floorplan.dev/gpus": 1}, lend="Always"),
            "annotations[floorplan.dev/lend]: a whole GPU has no",
        ),
        (pod(cluster_size="3"), "metadata.annotations[floorplan.dev/cluster-size]: should be 1, 2, 4 or 8"),
        (pod(affinity="oneside"), "[floorplan.dev/affinity]: should be 'Spread' or 'OneSide'"),
        (pod(placement="Tight"), "[floorplan.dev/placement]: should be Spread or Pack"),
        (pod(gpu_selector="product: H100"), "[floorplan.dev/gpu-selector]: 'product: H100' should look like"),
        (pod(gpu_selector="a in (b"), "should look like key=value"),
        (pod(gpu_selector="a," * 3000), "at most 4096 characters"),
        ({"spec": {"initContainers": pod()["spec"]["containers"]}}, "an init container cannot have a GPU"),
        (
            {"spec": {"containers": pod()["spec"]["containers"] * 2}},
            "[2].resources.limits: only one container",
        ),
    ],
)
def test_a_request_that_cannot_be_read_is_refused_with_its_field_and_the_fix(body, message):
    with pytest.raises(FloorplanError) as refusal:
        request_of(body)
    assert message in str(refusal.value)


def test_a_controllers_fault_is_named_from_its_own_root():
    root, template = template_of(
        {"kind": "CronJob", "spec": {"jobTemplate": {"spec": {"template": pod({SMS: 8})}}}}
    )
    with pytest.raises(FloorplanError, match=r"^spec\.jobTemplate\.spec\.template\.spec\.containers\[0\]"):
        request_of(template, root)


def test_an_annotation_that_does_nothing_is_warned_of():
    body = pod({GPUS: 1}, clustersize="2", profile="Compute", gpu_selector="a", owner="pod/x")
    assert list(idle_annotations(body, request_of(body))) == [
        "metadata.annotations[floorplan.dev/clustersize] does nothing; "
        "did you mean floorplan.dev/cluster-size?",
        "metadata.annotations[floorplan.dev/profile] does nothing for whole GPUs",
    ]


def test_a_selector_reads_as_kubectls_does():
    selector = LabelSelector.from_text(
        " floorplan.dev/product == H100 , zone in (a, b),tier notin (x),!spot,fast,k!=v,"
    )
    labels = {"floorplan.dev/product": "H100", "zone": "b", "fast": ""}
    assert selector.matches(labels)
    for spoilt in ({"floorplan.dev/product": "H200"}, {"zone": "c"}, {"tier": "x"}, {"spot": ""}, {"k": "v"}):
        assert not selector.matches(labels | spoilt)
    assert not selector.matches({"floorplan.dev/product": "H100", "zone": "b"})


def test_a_pods_owner_is_its_controller_as_kubectl_names_it():
    def owned(kind, name):
        references = [{"kind": "Other", "name": "x"}, {"kind": kind, "name": name, "controller": True}]
        return owner_of({"ownerReferences": references, "labels": {"pod-template-hash": "5d9f"}})

    assert owned("ReplicaSet", "chat-5d9f") == "deployment/chat"
    assert owned("ReplicaSet", "chat") == "replicaset/chat"
    assert owned("StatefulSet", "db") == "statefulset/db"
    assert [owner_of({"name": "one"}), owner_of({"generateName": "try-"})] == ["pod/one", "pod/try"]


def node(name, count, islands=(), numa=None, busy=(), spec=H100):
    def one(index):
        links = [
            Link(gpu=peer, lanes=6)
            for island in islands
            if index in island
            for peer in island
            if peer != index
        ]
        place = {"node": name, "index": index, "links": links or None, "numa_node": numa and numa[index]}
        return gpu(f"{name}{index}", spec.model_copy(update=place), carve_all(spec, ask(8)) * (index in busy))

    return [one(index) for index in range(count)]


def fleet_of(gpus):
    fleet = Fleet()
    for each in gpus:
        fleet.put(each)
    return fleet


def chosen(gpus, count):
    found = fleet_of(gpus).choose(Partition(gpus=count), ("team", "big"))
    return (
        found.message if isinstance(found, Shortfall) else [part.gpu.name for part in (found, *found.others)]
    )


@pytest.mark.parametrize(
    ("gpus", "count", "expected"),
    [
        (node("a", 4, [(0, 2), (1, 3)], busy=[0]), 2, ["a1", "a3"]),
        (node("a", 4, [(0, 1), (2, 3)], busy=[3]), 1, ["a2"]),
        (node("a", 4, [range(4)], numa=[0, 0, 1, 1], busy=[0]), 2, ["a2", "a3"]),
        (node("a", 4, [range(4)], numa=[0, 0, 1, 1], busy=[3]), 1, ["a2"]),
        (node("a", 2) + node("b", 4, [(1, 2)]), 2, ["b1", "b2"]),
        (node("a", 4, [range(4)]) + node("b", 4, [range(4)], busy=[0]), 2, ["b1", "b2"]),
        (node("a", 2, spec=RECORDED["h200-a"]) + node("b", 4), 1, ["b0"]),
        (
            node("a", 2, busy=[0]) + node("b", 1),
            2,
            "needs 2 empty GPUs of one kind on one node; the best node, a, has 1",
        ),
        (node("a", 1, busy=[0]), 1, "needs an empty GPU; every GPU that it may use has a tenant"),
    ],
    ids=[
        "the linked pair",
        "a single one breaks no pair",
        "one NUMA node behind a switch",
        "a single one leaves a NUMA node whole",
        "links before a full node",
        "a node in use before an empty one",
        "the smaller product",
        "never across nodes",
        "never beside a partition",
    ],
)
def test_whole_gpus_are_chosen_by_their_links_and_numa_nodes(gpus, count, expected):
    assert chosen(gpus, count) == expected


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 2), min_size=6, max_size=6), st.sets(st.integers(0, 5)), st.integers(1, 4))
def test_whole_gpus_are_empty_and_all_linked_whenever_some_such_group_is(island_of, busy, count):
    islands = [[index for index in range(6) if island_of[index] == island] for island in range(3)]
    found = chosen(node("a", 6, islands, busy=busy), count)
    free = set(range(6)) - busy
    assert isinstance(found, str) == (len(free) < count)
    if len(free) >= count:
        indices = {int(name[1]) for name in found}
        assert len(indices & free) == count
        could_be = any(len({island_of[i] for i in group}) == 1 for group in combinations(free, count))
        assert (len({island_of[i] for i in indices}) == 1) == could_be


def test_whole_gpus_are_cleared_where_that_evicts_fewest():
    gpus = node("a", 2, busy=[0, 1]) + node("b", 3, busy=[0, 2]) + node("c", 2, busy=[0])
    for each in gpus:
        each.ledger[:] = [entry.model_copy(update={"id": each.name}) for entry in each.ledger]
    priorities = {"a0": 0, "a1": 0, "b0": 5, "b2": 1, "c0": None}
    found = fleet_of(gpus).preempt(Partition(gpus=2), lambda entry: priorities[entry.id])
    assert {part.gpu.name: len(part.victims) for part in (found, *found.others)} == {"b1": 0, "b2": 1}


def test_only_what_no_matching_gpu_could_hold_when_empty_is_beyond_them():
    gpus = node("a", 2, busy=[0, 1]) + node("b", 1, spec=RECORDED["h200-a"])

    def beyond(selector="", **asked):
        found = beyond_every_gpu(gpus, Partition(**asked), LabelSelector.from_text(selector))
        return found and found.message

    assert beyond(sms=132, memory="100Gi") is None
    assert beyond(gpus=2) is None
    assert beyond("floorplan.dev/node=none", sms=999, memory="1Gi") is None
    assert "the largest GPU, a0, when empty, has the SMs" in beyond(
        "floorplan.dev/node=a", sms=8, memory="100Gi"
    )
    assert "has only 132 in all" in beyond(sms=200, memory="1Gi")
    assert beyond(gpus=3) == "needs 3 GPUs on one node; the largest node, a, has 2"
