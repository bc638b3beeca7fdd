"""The preload library's decisions, against a fake driver. tests/gpu shows that they hold on a real one."""

import re

import pytest

from floorplan.assignment import in_use, read_assignment

STOPPED = "ended with 78: floorplan: "


def current(process):
    return process("get(cuda.cuCtxGetCurrent)")


@pytest.mark.parametrize(("sms", "cluster_size"), [(32, 8), (12, 2)])
@pytest.mark.parametrize(
    "enter",
    [
        "call(cuda.cuCtxSetCurrent, 132)",
        "call(cuda.cuCtxPushCurrent_v2, get(cuda.cuDevicePrimaryCtxRetain, 0))",
        "call(ctypes.CDLL(None).cuCtxSetCurrent, 132)",
        "call(by_address('cuCtxSetCurrent', 13000), 132)",
        "get(cuda.cuCtxCreate_v2, 0, 0)",
        "get(by_address('cuCtxCreate', 10000), 0, 0)",
        "call(cuda.cuCtxSetCurrent, 132), call(cuda.cuDevicePrimaryCtxReset_v2, 0), "
        "call(cuda.cuCtxSetCurrent, 132)",
    ],
)
def test_every_way_into_a_context_leads_to_the_assigned_groups(assign, client, enter, sms, cluster_size):
    share, process = assign(sms, cluster_size), client()
    assert process("cuda.cuInit(0)") == 0
    process(enter)
    assert current(process) == sms
    assert sorted({int(group) for group in re.findall(r"group (\d+)", process.errors())}) == sorted(
        share.groups
    )


@pytest.mark.parametrize(
    ("sms", "traffic", "paced"), [(32, "Paced", 2), (32, "Full", 0), (32, "", 0), ("all", "Paced", 0)]
)
def test_each_context_of_a_paced_partition_prefers_the_smallest_l1(assign, client, sms, traffic, paced):
    assign(sms)
    process = client(FLOORPLAN_MEMORY_TRAFFIC=traffic)
    process("cuda.cuInit(0), get(cuda.cuDevicePrimaryCtxRetain, 0)")
    assert current(process) == 0
    process("get(cuda.cuCtxCreate_v2, 0, 0)")
    assert re.findall(r"context (\d+) prefers cache (\d)", process.errors()) == [("32", "1")] * paced


def test_green_contexts_of_the_program_are_split_from_its_partition(assign, client):
    assign(24)
    assert client()("cuda.cuInit(0), groups_seen()") == (0, 24)


@pytest.mark.parametrize(("sms", "told", "for_cublas"), [(40, 40, [5, 0, 0]), ("all", 132, [5, 5, 5])])
def test_the_sm_count_is_true_and_only_cublas_is_denied_large_clusters(assign, client, sms, told, for_cublas):
    assign(sms)
    process = client()
    assert process("cuda.cuInit(0), get(cuda.cuDeviceGetAttribute, 16, 0)") == (0, told)
    discovery = "_ZN6cublas8internal23nopClusterDiscoveryToolEv"
    assert process(f"[clusters_that_fit({discovery!r}, size) for size in (2, 4, 8)]") == for_cublas
    assert process("clusters_that_fit('attention', 8)") == 5


def test_a_whole_gpu_keeps_its_primary_context(assign, client):
    assign("all")
    process = client()
    process("cuda.cuInit(0), call(cuda.cuCtxSetCurrent, 132)")
    assert current(process) == 132
    assert "group" not in process.errors()


def test_the_slot_is_locked_from_the_first_use_of_cuda_to_the_end(assign, client, tmp_path):
    assign()
    process = client()
    process("by_address('cuInit', 2000) and 0")
    assert not in_use(tmp_path)
    process("by_address('cuInit', 2000)(0)")
    assert in_use(tmp_path)
    process.process.kill()
    process.process.wait()
    assert not in_use(tmp_path)


def test_a_thread_percentage_is_dropped_and_the_limit_is_set_before_the_driver_starts(assign, client):
    assign(memory="3Gi")
    process = client(CUDA_MPS_ACTIVE_THREAD_PERCENTAGE="30")
    process("cuda.cuInit(0)")
    getenv = "ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)(('getenv', ctypes.CDLL(None)))"
    assert process(f"{getenv}(b'CUDA_MPS_ACTIVE_THREAD_PERCENTAGE')") is None
    assert process(f"{getenv}(b'CUDA_MPS_PINNED_DEVICE_MEM_LIMIT')") == b"0=3072M"


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"FLOORPLAN_SLOT": "/nowhere"}, "this process has no assignment: /nowhere/lock"),
        ({"FLOORPLAN_POD_UID": "pod-2"}, "belongs to another pod than pod-2"),
        ({"FLOORPLAN_POD_UID": "pod-"}, "belongs to another pod"),
        ({"FLOORPLAN_POD_UID": ""}, "FLOORPLAN_POD_UID is not set"),
        ({"FAKE_NO_MPS": "1"}, "no MPS daemon answers"),
        ({"FAKE_TWO_GPUS": "1"}, "2 GPUs are visible"),
    ],
)
def test_a_process_that_cannot_be_confined_is_stopped(assign, client, variables, cause):
    assign()
    with pytest.raises(AssertionError, match=f"{STOPPED}.*{cause}"):
        client(**variables)("cuda.cuInit(0)")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("version=2", "format version 2"),
        (
            "gpu_uuid=GPU-other",
            "is for GPU-other, but the visible GPU is GPU-00000000-0000-4000-8000-000000000001",
        ),
        ("split=diagonal", "no valid `split`"),
        ("groups=", "no valid `groups`"),
        ("groups=1,1,2,3", "no valid `groups`"),
        ("groups=1,2,3,15", "no valid `groups`"),
        ("groups=1,-2", "no valid `groups`"),
        ("groups=1,2", "hold 16 SMs, but the assignment lists 32"),
        ("split_groups=16", "into 15 groups, but it was probed with 16"),
        ("memory_bytes=" + "9" * 30, "no valid `memory_bytes`"),
        ("sms=" + "1," * 600, "no valid `sms`"),
    ],
    ids=lambda text: text[:24],
)
def test_a_file_that_does_not_match_stops_the_process(assign, client, tmp_path, line, cause):
    assign()
    file = tmp_path / "assignment"
    file.write_text(re.sub(f"(?m)^{line.partition('=')[0]}=.*", line, file.read_text()))
    with pytest.raises(AssertionError, match=f"{STOPPED}.*{cause}"):
        client()("cuda.cuInit(0), call(cuda.cuCtxSetCurrent, 132)")


def test_a_version_1_file_opens_also_with_keys_that_were_added_later(assign, client, tmp_path):
    assign()
    (tmp_path / "assignment").write_text(
        "version=1\nowner=pod-1\ngpu_uuid=GPU-00000000-0000-4000-8000-000000000001\nfingerprint=9c5f4ce1446d\n"
        "split=fine\ngroups=8,9\nsplit_groups=66\nsms=124,125,126,127\nsides=0,0,0,0\nmemory_bytes=1073741824\n"
        "later=key\n"
    )
    process = client()
    process("cuda.cuInit(0), call(cuda.cuCtxSetCurrent, 132)")
    assert (current(process), read_assignment(tmp_path).sms) == (4, (124, 125, 126, 127))


def test_a_context_function_of_a_future_cuda_stops_the_process_only_if_it_is_called(assign, client):
    assign()
    process = client()
    assert process("cuda.cuInit(0), bool(by_address('cuCtxCreate', 99000))") == (0, True)
    with pytest.raises(AssertionError, match=f"{STOPPED}.*does not know"):
        process("by_address('cuCtxCreate', 99000)()")
