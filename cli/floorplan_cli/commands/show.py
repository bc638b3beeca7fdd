"""`floorplan show`."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from floorplan_cli.cluster.options import Context, Kubeconfig
from floorplan_core.errors import FloorplanError

if TYPE_CHECKING:
    from floorplan_core.api.topology import GPUTopology
    from floorplan_core.display.die import Die
    from floorplan_core.display.figures import GpuFigures


class Output(StrEnum):
    TEXT = "text"
    JSON = "json"


def show(
    only: Annotated[
        list[str] | None,
        typer.Argument(metavar="GPU or NODE", help="Draw only these.", show_default=False),
    ] = None,
    files: Annotated[
        list[Path] | None,
        typer.Option("--filename", "-f", help="Read GPUTopology objects from a file, a folder or -."),
    ] = None,
    local: Annotated[
        bool, typer.Option("--local", help="Draw this host's GPUs, with the tenants of `floorplan run`.")
    ] = False,
    ids: Annotated[bool, typer.Option("--ids", help="List each tenant's SM ids.")] = False,
    output: Annotated[
        Output, typer.Option("--output", "-o", help="json gives the GPUs, their tenants and their figures.")
    ] = Output.TEXT,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Draw each GPU's sides, GPCs and tenants, and list what waits. Reads the cluster, -f or --local."""
    import json

    from floorplan_cli.diemap import print_text, render
    from floorplan_core.display.die import die_of

    only, waiting = only or [], list[str]()
    figures: dict[str, GpuFigures] = {}
    if local and files:
        raise FloorplanError("--local cannot be combined with -f")
    if local:
        from floorplan_cli.host.reservations import Host

        host = Host()
        gpus = host.topologies()
        figures = host.figures(gpu.spec for gpu in gpus)
    elif files:
        from floorplan_cli.manifests.reading import read_objects

        # `-f chips/*.yaml` leaves all but the first file among the arguments.
        more = [name for name in only if Path(name).is_file()]
        only = [name for name in only if name not in more]
        gpus, _ = read_objects([*files, *map(Path, more)])
        if not gpus:
            raise FloorplanError(f"{', '.join(map(str, files))}: found no GPUTopology")
    else:
        with_waiting = not only and output is Output.TEXT
        gpus, figures, waiting = _from_cluster(kubeconfig, context, only, with_waiting=with_waiting)

    for name in only:
        if not any(name in (gpu.name, gpu.spec.node) for gpu in gpus):
            raise FloorplanError(f"there is no GPU, and no node with a GPU, named {name}")
    chosen = sorted(_chosen(gpus, only), key=lambda gpu: (gpu.spec.node, gpu.spec.index))
    if output is Output.JSON:
        dies = [die_of(gpu, figures=figures.get(gpu.name)) for gpu in chosen]
        print(json.dumps({"gpus": [_as_json(die) for die in dies]}, indent=2))
    elif not gpus:
        print("No GPU has been published. `floorplan doctor` looks for the cause.")
    else:
        print_text(render(chosen, figures, ids=ids))
    if waiting:
        print("", *waiting, sep="\n")


def _chosen(gpus: "list[GPUTopology]", only: list[str]) -> "list[GPUTopology]":
    return [gpu for gpu in gpus if not only or gpu.name in only or gpu.spec.node in only]


def _as_json(die: "Die") -> dict[str, object]:
    spec = die.spec
    facts = {
        "name": die.name,
        "node": spec.node,
        "index": spec.index,
        "uuid": spec.uuid,
        "product": spec.product,
    }
    tenants = [tenant.share.wire() | tenant.figures.wire() for tenant in die.tenants]
    return {**facts, "health": die.health.wire(), **die.figures.wire(), "tenants": tenants}


def _from_cluster(
    kubeconfig: Path | None, context: str | None, only: list[str], *, with_waiting: bool
) -> "tuple[list[GPUTopology], dict[str, GpuFigures], list[str]]":
    """The GPUs, the figures of those that are asked for, and the lines that say what waits."""
    import asyncio
    import sys

    from floorplan_cli.cluster.figures import read_figures
    from floorplan_cli.cluster.reading import read_gpus
    from floorplan_cli.cluster.waiting import read_waiting
    from floorplan_cli.diemap import columns, printable
    from floorplan_core.display.waiting import HEADINGS
    from floorplan_core.kube.client import KubeError, connect

    async def read() -> "tuple[list[GPUTopology], dict[str, GpuFigures], list[str]]":
        async with connect(kubeconfig, context) as kube:
            gpus, unreadable = await read_gpus(kube)
            for name, fault in unreadable.items():
                print(printable(f"floorplan: skipping GPUTopology {name}: {fault}"), file=sys.stderr)
            try:
                figures = await read_figures(kube, {gpu.spec.node for gpu in _chosen(gpus, only)})
            except KubeError as error:
                figures = {}
                print(printable(f"floorplan: busy times are left out: {error.detail}"), file=sys.stderr)
            try:
                waiting = await read_waiting(kube) if with_waiting else []
            except KubeError as error:
                if error.status != 403:
                    raise
                return gpus, figures, ["You may not list every namespace's pods, so what waits is left out."]
        rows = [["WAITING", *map(str.upper, HEADINGS[1:])], *(list(map(str, row)) for row in waiting)]
        return gpus, figures, columns(rows) if waiting else []

    return asyncio.run(read())
