"""A kubelet's side of the device-plugin protocol, and the real plugin served against it.

tests/cluster has the same against real kubelets. This one also runs where there is a GPU and no cluster.
"""

import asyncio
import contextlib
import os
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from floorplan_core.api.topology import LedgerEntry
from floorplan_core.names import slot_resource
from floorplan_deviceplugin.kubelet.client import Kubelet
from floorplan_deviceplugin.kubelet.node import Node
from floorplan_deviceplugin.kubelet.plugin import Plugin
from floorplan_deviceplugin.share.edits import Editor
from floorplan_node.state import Inventory
from testbed.shell import wait_for
from tests.node import kubelet_wire as wire
from tests.node.kubelet_wire import messages


def entry(gpu, share, pod, **changes):
    fields = {"id": pod, "namespace": "default", "workload": "chat", "pod": pod, "pod_uid": f"uid-{pod}"}
    return LedgerEntry(**{**dict(share), **fields, "fingerprint": gpu.fingerprint, **changes})


class Connection:
    """To one registered resource."""

    def __init__(self, socket):
        self.channel = grpc.insecure_channel(wire.address(socket))
        self.devices = {}
        self.stream = wire.LIST_AND_WATCH.on(self.channel)(messages.Empty())
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self):
        with contextlib.suppress(grpc.RpcError):
            for update in self.stream:
                self.devices = {device.id: device.health for device in update.devices}

    def call(self, method, **fields):
        return method.on(self.channel)(method.request(**fields), timeout=60)


class StandInKubelet:
    def __init__(self, root):
        self.root = root
        self.registrations = []
        self.connections = {}
        self.held = []
        self.bare = []
        """The pods that it lists with no device."""
        self.rate_limited_calls = 0
        for folder in ("device-plugins", "pod-resources"):
            (root / folder).mkdir(parents=True)
        self.start()

    def start(self):
        for socket in self.root.glob("*/*.sock"):
            socket.unlink(missing_ok=True)
        handlers = [wire.REGISTER.served_by(self._register), wire.LIST_PODS.served_by(self._list)]
        self._server = grpc.server(ThreadPoolExecutor(4), handlers)
        for folder in ("device-plugins", "pod-resources"):
            self._server.add_insecure_port(wire.address(self.root / folder / "kubelet.sock"))
        self._server.start()

    def stop(self):
        self._server.stop(0).wait()
        for connection in self.connections.values():
            connection.channel.close()
        self.connections = {}

    def plugin(self, index=0):
        """The connection, once the plugin has listed its devices. Takes a GPU's index or a resource."""
        resource = slot_resource(index) if isinstance(index, int) else index
        wait_for(
            lambda: resource in self.connections and self.connections[resource].devices, resource, 60, 0.02
        )
        return self.connections[resource]

    def admit(self, pod, index=0):
        """Give the pod a free slot. Returns the slot and what Allocate adds to the container."""
        plugin = self.plugin(index)
        free = sorted(plugin.devices.keys() - {slot for _, _, slot in self.held}, reverse=True)
        (slot,) = plugin.call(wire.PREFER, containers=[{"available": free, "size": 1}]).containers[0].ids
        (edits,) = plugin.call(wire.ALLOCATE, containers=[{"ids": [slot]}]).containers
        self.held.append((pod, slot_resource(index), slot))
        return slot, edits

    def admit_to(self, resource, pod, count=1):
        """As `admit`, for a resource of the whole node. Like a kubelet, it lists the pod from the start."""
        plugin = self.plugin(resource)
        healthy = {name for name, health in plugin.devices.items() if health == "Healthy"}
        free = sorted(healthy - {name for _, _, name in self.held}, reverse=True)
        self.bare.append(pod)
        ids = plugin.call(wire.PREFER, containers=[{"available": free, "size": count}]).containers[0].ids
        (edits,) = plugin.call(wire.ALLOCATE, containers=[{"ids": ids[::-1]}]).containers
        self.bare.remove(pod)
        self.held += [(pod, resource, name) for name in ids]
        return list(ids), edits

    def forget(self, pod):
        self.held = [held for held in self.held if held[0] != pod]

    def pre_start(self, *slots, index=0):
        self.plugin(index).call(wire.PRE_START, ids=slots)

    def _register(self, request, context):
        self.connections[request.resource] = Connection(self.root / "device-plugins" / request.endpoint)
        self.registrations.append(request)
        return messages.Empty()

    def _list(self, request, context):
        if self.rate_limited_calls:
            self.rate_limited_calls -= 1
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "rejected by rate limit")
        answer = messages.PodList()
        for pod in dict.fromkeys([*(pod for pod, _, _ in self.held), *self.bare]):
            devices = [{"resource": resource, "ids": [name]} for p, resource, name in self.held if p == pod]
            containers = [{"name": "sidecar"}, {"name": "main", "devices": devices}]
            answer.pods.add(name=pod, namespace="default", containers=containers)
        return answer


class ServedPlugin:
    """The real plugin on a thread, with a ledger that is a list, and pods that are a dict by name."""

    def __init__(self, state, gpus, kubelet_root, handover=None):
        self.state = state
        self.ledger, self.other_ledgers, self.pods = [], {}, {}
        self.publish(gpus)

        def watched(gpu):
            return list(self.other_ledgers.get(gpu.index, self.ledger))

        async def read_ledger(gpu):
            return watched(gpu)

        async def read_pod(name):
            if isinstance(pod := self.pods.get(name.name), Exception):
                raise pod
            return pod

        kubelet, editor = Kubelet(kubelet_root), Editor(state, handover)
        readers = {"read_ledger": read_ledger, "read_pod": read_pod, "watched_ledger": watched}
        self.plugin = Plugin(Node(state=state, kubelet=kubelet, editor=editor, **readers))
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), daemon=True)
        self._thread.start()

    def publish(self, gpus):
        usable = [gpu.uuid for gpu in gpus if gpu.health.state == "Healthy"]
        self.state.write_inventory(Inventory(gpus=gpus, in_service=usable))

    def close(self):
        self._stopping.set()
        self._thread.join(30)

    async def _serve(self):
        task = asyncio.create_task(self.plugin.run())
        await asyncio.to_thread(self._stopping.wait)
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


class Bench(ServedPlugin):
    """The plugin with a stand-in kubelet."""

    def __init__(self, state, gpus, handover=None):
        self._root = tempfile.TemporaryDirectory(dir="/tmp")  # socket paths are short
        self.kubelet = StandInKubelet(Path(self._root.name))
        super().__init__(state, gpus, self.kubelet.root, handover)

    def close(self):
        super().close()
        self.kubelet.stop()
        self._root.cleanup()


def run_as_container(edits, pod_uid, command, *, isolated=False):
    """Run a command in a mount namespace of its own, with Allocate's mounts and variables.

    It gets nothing else but the pod's UID and the search paths that an image would bring. `isolated` adds
    what else a pod has of its own: PID, IPC and network namespaces, and a /dev/shm of the usual size.
    """
    image = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH", "HOME") if name in os.environ}
    environment = {**image, **{e.key: e.value for e in edits.envs}, "FLOORPLAN_POD_UID": pod_uid}
    mounts = [
        word for m in edits.mounts for word in ("ro" if m.read_only else "rw", m.host_path, m.container_path)
    ]
    namespaces = ["--pid", "--fork", "--kill-child", "--mount-proc", "--ipc", "--net"] if isolated else []
    settings = {
        "HOST_MOUNT_NAMESPACE": os.readlink("/proc/self/ns/mnt"),
        "SHM_SIZE": "64m" if isolated else "",
    }
    with tempfile.TemporaryDirectory() as scratch:
        enter = ["unshare", "--mount", *namespaces, "sh", Path(__file__).with_name("container.sh"), scratch]
        variables = [f"{name}={value}" for name, value in environment.items()]
        return subprocess.run(
            [*enter, *mounts, "--", "env", "-i", *variables, *command],
            env={**os.environ, **settings},
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=240,
        )
