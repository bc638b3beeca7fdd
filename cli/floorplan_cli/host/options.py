"""The arguments that `run` and `size` share."""

from typing import TYPE_CHECKING, Annotated

import typer

from floorplan_core.errors import FloorplanError

if TYPE_CHECKING:
    from floorplan_core.api.partition import Partition

Command = Annotated[list[str], typer.Argument(metavar="-- CMD...", help="An unmodified CUDA program.")]
Memory = Annotated[
    str, typer.Option(metavar="Q", help="GPU memory for CMD and its children, such as 16Gi, or `all`.")
]
ClusterSize = Annotated[
    int, typer.Option(metavar="C", help="The largest thread-block cluster that CMD launches: 1, 2, 4 or 8.")
]
GpuIndex = Annotated[
    int | None,
    typer.Option(metavar="INDEX", help="Use this GPU, as nvidia-smi counts. Default: the best fit."),
]


def partition_of(
    sms: str | int, memory: str, cluster_size: int, max_sms: str | None = None, **fields: str
) -> "Partition":
    from floorplan_core.api.partition import Partition

    own, most = _count(sms), _count(max_sms)
    if isinstance(own, int) and isinstance(most, int) and most < own:
        raise FloorplanError(f"--max-sms should be at least --sms, or `all`; {most} is less than {own}")
    counts = {"sms": own, "maxSMs": most}
    return Partition.parse({**counts, "memory": memory, "clusterSize": cluster_size, **fields})


def _count(sms: str | int | None) -> str | int | None:
    return int(str(sms)) if str(sms).isdecimal() and len(str(sms)) < 10 else sms
