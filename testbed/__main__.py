"""`python -m testbed`: what the Makefile runs."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from floorplan_core.names import TOPOLOGIES
from testbed import cluster, images
from testbed.runs import rehearsal
from testbed.runs.demo import show_demo
from testbed.runs.faults.resizing import ResizingRun
from testbed.runs.faults.run import LONG_ROUND
from testbed.runs.faults.scaling import ScalingRun
from testbed.shell import unwind_on_signals, wait_for
from testbed.tools import checking_tools, control_plane_tools, debian_obstacle, debian_tools

SETTLE_LIMIT_S = 60

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.command()
def demo() -> None:
    """Place the examples on a real control plane with stand-in nodes."""
    show_demo()


@app.command()
def tools() -> None:
    """Print the folder with Helm and kubectl."""
    print(control_plane_tools())


@app.command()
def prepare() -> None:
    """Fetch what the tests need, so that no test's time limit pays for it."""
    control_plane_tools()
    if not debian_obstacle():
        checking_tools()
    if reason := cluster.obstacle():
        print(f"The cluster tests cannot run: {reason}.")
    else:
        debian_tools()
        images.build_flags()


@app.command()
def faults(
    count: Annotated[int, typer.Option(min=1)] = 200,
    seed: int = 1,
    resizing: Annotated[bool, typer.Option(help="Resize and move borrowers, on one GPU a node.")] = False,
    output: Annotated[Path | None, typer.Option(help="Store the table in this file.")] = None,
) -> None:
    """Kill components and pause the leading operator at random, on two real nodes while workloads change."""
    _require_root()
    kind, gpus = (ResizingRun, 1) if resizing else (ScalingRun, 2)
    with cluster.real_cluster() as running:
        node = {**running.values["node"], "recordedChips": ["h100-a"] * gpus}
        two = {"replicas": 2}
        running.install({**running.values, "node": node, "operator": two, "webhook": two})
        running.deploy()
        wait_for(lambda: len(running.items(TOPOLOGIES)) == gpus * len(running.nodes), "the GPUs")
        report = kind(running, seed).run(count, LONG_ROUND)
        failed = bool(report.violations) or max(report.settle_s) > SETTLE_LIMIT_S
        if failed:
            print(running.describe())
    print(report.table())
    if output:
        output.write_text(report.table())
    raise typer.Exit(failed)


@app.command()
def rehearse_release() -> None:
    """Run `make release` against a registry on loopback, then pull and run what it pushed."""
    _require_root()
    rehearsal.rehearse()


def _require_root() -> None:
    if reason := cluster.obstacle():
        sys.exit(f"This cannot run here: {reason}.")


unwind_on_signals()
app()
