"""`floorplan run`."""

import os
from typing import Annotated

import typer

from floorplan_cli.host.options import ClusterSize, Command, GpuIndex, Memory, partition_of


def run(
    command: Command,
    sms: Annotated[str, typer.Option(metavar="N", help="How many SMs, or `all`.")],
    memory: Memory,
    cluster_size: ClusterSize = 8,
    affinity: Annotated[str, typer.Option(help="Spread or OneSide.")] = "Spread",
    profile: Annotated[str, typer.Option(help="Balanced, Compute or Bandwidth.")] = "Balanced",
    gpu: GpuIndex = None,
    memory_traffic: Annotated[
        str, typer.Option(help="Full, or Paced to shorten the neighbours' waits for memory.")
    ] = "Full",
    max_sms: Annotated[
        str | None, typer.Option(metavar="N", help="Borrow free and lent SMs, up to N in all, or `all`.")
    ] = None,
    lend: Annotated[
        str, typer.Option(help="When borrowers may run on CMD's SMs: Never, WhenIdle, ForBursts or Always.")
    ] = "Never",
    priority: Annotated[
        int, typer.Option(help="With --max-sms: above 0, CMD's work goes first on SMs that are shared.")
    ] = 0,
) -> None:
    """Run CMD on SMs of its own on this host, and exit as it does.

    Concurrent calls by one user get disjoint SMs. MPS starts with the first and stops with the last.
    """
    fields = {"affinity": affinity, "profile": profile, "memoryTraffic": memory_traffic, "lend": lend}
    partition = partition_of(sms, memory, cluster_size, max_sms, **fields)

    from floorplan_cli.host.reservations import Host
    from floorplan_cli.host.tenant import exit_status, tenant

    name = os.path.basename(command[0]).encode(errors="replace").decode()
    with Host().reserve(partition, name, gpu, priority) as reservation, tenant(reservation, command) as child:
        child.wait()
    raise typer.Exit(exit_status(child))
