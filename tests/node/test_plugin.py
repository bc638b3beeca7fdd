"""The device plugin over real gRPC, against a stand-in kubelet."""

import contextlib
import fcntl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

from floorplan import payload
from floorplan.assignment import LOCK_FILE, read_assignment
from floorplan_core.api.topology import Health, Share
from floorplan_core.names import GPUS_RESOURCE, PARTITION_RESOURCE
from floorplan_deviceplugin.share.edits import CONTAINER_VERIFY, Editor
from floorplan_deviceplugin.share.slots import Slot
from testbed.shell import wait_for
from tests.node import kubelet_wire as wire
from tests.node.standin_kubelet import Bench, entry, run_as_container


@pytest.fixture
def bench(state, h100):
    with contextlib.closing(Bench(state, [h100])) as bench:
        yield bench


def group(gpu, number):
    return Share(split="aligned", groups=[number], sms=gpu.splits.aligned[number], memory_bytes=1 << 30)


def build_driver(folder):
    driver = folder / "libcuda.so.1"
    source = Path(__file__).parents[1] / "runtime/fake_driver.c"
    subprocess.run(
        ["cc", "-shared", "-fPIC", f"-Wl,-Bsymbolic,-soname,{driver.name}", source, "-o", driver], check=True
    )
    return driver


def mounts_of(edits):
    return {mount.container_path: (Path(mount.host_path), mount.read_only) for mount in edits.mounts}


def assignment_in(edits):
    return read_assignment(mounts_of(edits)["/run/floorplan/slot"][0])


def test_only_probed_gpus_are_offered_each_as_48_slots_of_its_own_resource(bench, h100):
    mig = {"index": 1, "uuid": "GPU-mig", "health": Health(state="Unsupported", reason="MIGEnabled")}
    bench.publish([h100, h100.model_copy(update=mig), h100.model_copy(update={"index": 2, "uuid": "GPU-c"})])
    assert bench.kubelet.plugin(2).devices == {f"GPU-c::{k}": "Healthy" for k in range(48)}
    assert len(bench.kubelet.plugin(0).devices) == 48
    assert "floorplan.dev/gpu-1" not in bench.kubelet.connections
    assert bench.kubelet.plugin(GPUS_RESOURCE).devices.keys() == {h100.uuid, "GPU-c"}
    slots = {f"{uuid}::{k}" for uuid in (h100.uuid, "GPU-c") for k in range(48, 96)}
    assert bench.kubelet.plugin(PARTITION_RESOURCE).devices.keys() == slots
    assert all(r.options.pre_start_required and r.version == "v1beta1" for r in bench.kubelet.registrations)


def test_allocate_gives_the_gpu_the_pipes_the_slot_and_the_preload(bench, h100):
    slot, edits = bench.kubelet.admit("a")
    assert {e.key: e.value for e in edits.envs} == {
        "NVIDIA_VISIBLE_DEVICES": h100.uuid,
        "CUDA_MPS_PIPE_DIRECTORY": "/run/floorplan/mps",
        "CUDA_INJECTION64_PATH": "/run/floorplan/libfloorplan-guard.so",
    }
    mounts = mounts_of(edits)
    assert all(host.exists() for host, _ in mounts.values())
    writable = [path for path, (_, read_only) in mounts.items() if not read_only]
    assert writable == ["/run/floorplan/notes", "/run/floorplan/activity", "/run/floorplan/mps"]
    assert mounts["/run/floorplan/notes"][0].stat().st_mode & 0o777 == 0o666
    assert (
        mounts["/run/floorplan/libfloorplan-guard.so"][0].read_bytes() == payload.GUARD_LIBRARY.read_bytes()
    )
    assert mounts["/run/floorplan/mps"][0] == bench.state.mps(h100.uuid).pipe
    assert mounts["/run/floorplan/slot"][0] == Slot.parse(slot).folder(bench.state)
    (library,) = mounts["/etc/ld.so.preload"][0].read_text().split()
    assert mounts[library][0].read_bytes() == payload.PRELOAD_LIBRARY.read_bytes()


def test_a_recorded_gpu_gives_no_device_and_no_mps_and_says_so(state, h100):
    edits = Editor(state).edits(Slot(h100.uuid, 0), recorded=True)
    assert edits.environment.items() >= {
        ("NVIDIA_VISIBLE_DEVICES", "void"),
        ("FLOORPLAN_GPU_SOURCE", "Recorded"),
    }
    assert [mount.container.name for mount in edits.mounts if not mount.read_only] == ["notes", "activity"]


def test_running_tenants_keep_their_library_when_the_plugin_is_upgraded(state, tmp_path, monkeypatch):
    def library():
        mounts = Editor(state).edits(Slot("GPU-a", 0), recorded=True).mounts
        return next(mount.host for mount in mounts if mount.container.suffix == ".so")

    old, content = library(), payload.PRELOAD_LIBRARY.read_bytes()
    inode = old.stat().st_ino
    assert library().stat().st_ino == inode
    (tmp_path / "new.so").write_bytes(b"newer")
    monkeypatch.setattr(payload, "PRELOAD_LIBRARY", tmp_path / "new.so")
    assert library().read_bytes() == b"newer"
    assert old.read_bytes() == content


def test_pods_that_start_at_once_each_get_their_own_share_despite_the_rate_limit(bench, h100):
    admitted = [bench.kubelet.admit(f"p{n}") for n in range(10)]
    bench.ledger = [entry(h100, group(h100, 9 - n), f"p{n}") for n in range(10)]
    bench.kubelet.rate_limited_calls = 12
    with ThreadPoolExecutor(10) as pool:
        list(pool.map(bench.kubelet.pre_start, [slot for slot, _ in admitted]))
    written = [assignment_in(edits) for _, edits in admitted]
    assert [(a.owner, a.groups) for a in written] == [(f"uid-p{n}", (9 - n,)) for n in range(10)]


def test_a_container_waits_for_the_operator_to_record_its_pods_uid(bench, h100):
    slot, edits = bench.kubelet.admit("a")
    bench.ledger = [entry(h100, group(h100, 0), "a", pod_uid=None)]
    threading.Timer(0.3, setattr, [bench, "ledger", [entry(h100, group(h100, 0), "a")]]).start()
    bench.kubelet.pre_start(slot)
    assert assignment_in(edits).owner == "uid-a"


def test_a_refusal_reaches_the_kubelet_with_its_cause_and_writes_nothing(bench, h100):
    (slot, edits), (other, _) = bench.kubelet.admit("stranger"), bench.kubelet.admit("a")
    bench.ledger = [entry(h100, group(h100, 0), "a")]
    with pytest.raises(grpc.RpcError, match="pod default/stranger has no share of GPU 0"):
        bench.kubelet.pre_start(slot)
    with pytest.raises(grpc.RpcError, match=r"may ask for one floorplan\.dev/gpu-0, not 2"):
        bench.kubelet.pre_start(other, slot)
    assert assignment_in(edits) is None


def test_slots_that_the_kubelet_wrongly_takes_for_free_are_preferred_last(bench, h100):
    (held, edits), (assigned, _) = bench.kubelet.admit("a"), bench.kubelet.admit("b")
    bench.ledger = [entry(h100, group(h100, 0), "a"), entry(h100, group(h100, 1), "b")]
    bench.kubelet.pre_start(held)
    bench.kubelet.pre_start(assigned)
    first, empty = f"{h100.uuid}::40", f"{h100.uuid}::30"
    choice = {"available": [held, assigned, first, empty], "must_include": [first], "size": 3}
    with (mounts_of(edits)["/run/floorplan/slot"][0] / LOCK_FILE).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        answer = bench.kubelet.plugin().call(wire.PREFER, containers=[choice])
    assert answer.containers[0].ids == [first, empty, assigned]


def test_a_slot_that_the_kubelet_lists_twice_goes_to_the_pod_in_the_ledger(bench, h100):
    slot, edits = bench.kubelet.admit("old")
    bench.kubelet.held.append(("new", "floorplan.dev/gpu-0", slot))
    bench.ledger = [entry(h100, group(h100, 0), "new")]
    bench.kubelet.pre_start(slot)
    assert assignment_in(edits).owner == "uid-new"


@pytest.mark.parametrize("mishap", ["the stream ends", "the socket goes"])
def test_the_plugin_registers_again(bench, mishap):
    first = bench.kubelet.plugin()
    if mishap == "the stream ends":
        first.stream.cancel()
    else:
        next(bench.kubelet.root.glob("device-plugins/floorplan-gpu0-*.sock")).unlink()
    wait_for(lambda: bench.kubelet.plugin() is not first, "a second registration")
    assert bench.kubelet.admit("a")[1].mounts


def test_the_plugin_is_ready_only_with_a_live_stream(bench):
    resources = ["floorplan.dev/gpu-0", PARTITION_RESOURCE, GPUS_RESOURCE]
    for resource in resources:
        bench.kubelet.plugin(resource)
    assert bench.plugin.unready() is None
    bench.kubelet.stop()
    complaint = f"the kubelet is not listening to {', '.join(resources)}"
    wait_for(lambda: bench.plugin.unready() == complaint, "the plugin to notice")
    bench.kubelet.start()
    for resource in resources:
        bench.kubelet.plugin(resource)
    assert bench.plugin.unready() is None


def test_an_unhealthy_gpu_starts_no_container_and_its_replacement_has_new_slots(bench, h100):
    slot, _ = bench.kubelet.admit("a")
    bench.ledger = [entry(h100, group(h100, 0), "a")]
    plugin = bench.kubelet.plugin()
    health = Health(state="Unhealthy", reason="XidError", message="Xid 79")
    bench.publish([h100.model_copy(update={"health": health})])
    wait_for(lambda: set(plugin.devices.values()) == {"Unhealthy"}, "the slots to be unhealthy")
    with pytest.raises(grpc.RpcError, match=r"out of service \(XidError\): Xid 79"):
        bench.kubelet.pre_start(slot)
    bench.publish([h100.model_copy(update={"uuid": "GPU-new"})])
    wait_for(lambda: plugin.devices.get("GPU-new::0") == "Healthy", "the new GPU's slots")
    with pytest.raises(grpc.RpcError, match="GPU 0 is now GPU-new"):
        bench.kubelet.pre_start(slot)


@pytest.mark.usefixtures("may_mount")
@pytest.mark.parametrize("isolated", [False, True])
def test_a_process_with_allocates_files_has_the_library_and_leaves_the_host_alone(bench, h100, isolated):
    slot, edits = bench.kubelet.admit("a")
    bench.ledger = [entry(h100, group(h100, 0), "a")]
    bench.kubelet.pre_start(slot)
    before = sorted(Path("/etc").iterdir())
    script = (
        "cat /proc/self/maps /run/floorplan/slot/assignment /etc/passwd; touch /run/floorplan/slot/x; "
        f'"$0" {CONTAINER_VERIFY} --help'
    )
    done = run_as_container(edits, "uid-a", ["sh", "-c", script, sys.executable], isolated=isolated)
    assert done.returncode == 0, done.stderr
    for expected in ("/run/floorplan/libfloorplan.so", "owner=uid-a", "root:", "usage: floorplan verify"):
        assert expected in done.stdout
    assert "Read-only file system" in done.stderr
    assert sorted(Path("/etc").iterdir()) == before


@pytest.mark.usefixtures("may_mount")
def test_the_mounted_library_lets_cuda_start_only_with_the_pods_own_assignment(bench, h100, tmp_path):
    driver = build_driver(tmp_path)
    script = f"import ctypes, sys; sys.exit(ctypes.CDLL({str(driver)!r}).cuInit(0))"
    slot, edits = bench.kubelet.admit("a")
    bench.ledger = [entry(h100, group(h100, 0), "a")]

    def start_cuda(uid):
        done = run_as_container(edits, uid, [sys.executable, "-S", "-c", script])
        return f"{done.returncode} {done.stderr}"

    assert start_cuda("uid-a").startswith("78 floorplan: this process has no assignment")
    bench.kubelet.pre_start(slot)
    assert start_cuda("uid-a") == "0 "
    assert start_cuda("uid-b").startswith(
        "78 floorplan: /run/floorplan/slot/assignment belongs to another pod"
    )
