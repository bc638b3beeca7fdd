"""Offers the kubelet the probed GPUs, in slots and whole, and gives each container its pod's share."""

import argparse
from pathlib import Path

from floorplan_core.api.fingerprint import label_value
from floorplan_core.api.topology import LedgerEntry, TopologySpec
from floorplan_core.kube.client import PODS, TOPOLOGIES, Object, connect
from floorplan_core.kube.mirror import Mirror
from floorplan_core.names import NODE_LABEL, topology_name
from floorplan_deviceplugin.kubelet.client import Kubelet
from floorplan_deviceplugin.kubelet.node import Node
from floorplan_deviceplugin.kubelet.plugin import Plugin
from floorplan_deviceplugin.share.edits import Editor
from floorplan_deviceplugin.share.handover import Handover, HostFolder
from floorplan_deviceplugin.share.slots import PodName, ledger_of
from floorplan_node import service
from floorplan_node.state import NodeState


async def _run(options: argparse.Namespace) -> None:
    state = NodeState(options.state_dir.absolute())
    async with connect() as kube:
        topologies = Mirror(kube, TOPOLOGIES, labels=f"{NODE_LABEL}={label_value(options.node)}")

        def watched_ledger(gpu: TopologySpec) -> object:
            topology = topologies.named(topology_name(options.node, gpu.index)) or {}
            return (topology.get("status") or {}).get("assignments")

        async def read_ledger(gpu: TopologySpec) -> list[LedgerEntry]:
            name = topology_name(options.node, gpu.index)
            return ledger_of(name, await kube.find(TOPOLOGIES, name))

        async def read_pod(name: PodName) -> Object | None:
            pod = await kube.find(PODS, name.name, namespace=name.namespace)
            return pod if pod and pod["spec"].get("nodeName") == options.node else None

        kubelet = Kubelet(options.kubelet_root.absolute())
        root = options.driver_root
        handover = Handover(
            cdi_folders=options.cdi_dir,
            kind=options.device_kind,
            host_dev=options.host_dev,
            by_mount=options.request_by_mount,
            driver=HostFolder(root.absolute(), options.host_driver_root or root.absolute()) if root else None,
        )
        node = Node(
            state=state,
            kubelet=kubelet,
            editor=Editor(state, handover),
            read_ledger=read_ledger,
            read_pod=read_pod,
            watched_ledger=watched_ledger,
        )
        plugin = Plugin(node)
        jobs = [plugin.run(), topologies.run()]
        if options.port:
            app = service.health_app("Floorplan device plugin", live=lambda: None, ready=plugin.unready)
            jobs.append(service.serve(app, options.port))
        await service.together(*jobs)


def main() -> None:
    parser = service.parser("floorplan_deviceplugin", __doc__)
    parser.add_argument("--kubelet-root", type=Path, default=Path("/var/lib/kubelet"))
    parser.add_argument("--cdi-dir", type=Path, action="append", default=[], help="a folder of CDI specs")
    parser.add_argument("--device-kind", help="name GPUs to the NVIDIA runtime under this CDI kind")
    parser.add_argument("--host-dev", type=Path, help="the host's /dev, to pass tenants their device nodes")
    parser.add_argument("--request-by-mount", action="store_true", help="ask the toolkit by a mount")
    parser.add_argument("--driver-root", type=Path, help="mount this folder's driver into tenants")
    parser.add_argument("--host-driver-root", type=Path, help="that folder's path on the host")
    parser.add_argument("--port", type=int, help="serve /healthz and /readyz")
    service.run(_run(parser.parse_args()))


if __name__ == "__main__":
    main()
