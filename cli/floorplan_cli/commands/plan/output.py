"""Prints a plan."""

import json
from collections import Counter, defaultdict
from itertools import groupby

from floorplan_cli.commands.plan.planning import Placed, Plan, Waiting
from floorplan_cli.diemap import columns, die_map, print_text, printable
from floorplan_core.api.quantity import format_bytes
from floorplan_core.api.topology import Share
from floorplan_core.display.die import die_of, per_side


def as_json(plan: Plan) -> str:
    def replica(item: Placed | Waiting) -> dict[str, object]:
        return {"workload": item.workload.name, "namespace": item.workload.namespace, "replica": item.replica}

    def place(item: Placed) -> dict[str, object]:
        gpu, share = item.parts[0]
        whole = {"gpus": [part.name for part, _ in item.parts]} if share.gpus else {}
        return {"gpu": gpu.name, "sms": share.sms, **whole}

    return json.dumps(
        {
            "assignments": [replica(p) | place(p) for p in plan.placed],
            "pending": [
                {**replica(w), "reason": w.shortfall.reason, "message": w.shortfall.message}
                for w in plan.waiting
            ],
        }
    )


def print_plan(plan: Plan, *, draw: bool) -> None:
    rows = [
        [
            _name(item),
            str(item.replica),
            gpu.name,
            "whole" if share.gpus else str(len(share.sms)),
            per_side(gpu.spec, share),
            format_bytes(share.memory_bytes),
            item.state,
        ]
        for item in plan.placed
        for gpu, share in item.parts
    ]
    lines = (
        columns([["WORKLOAD", "REPLICA", "GPU", "SMS", "SIDES", "MEMORY", "STATE"], *rows]) if rows else []
    )
    for _, group in groupby(plan.waiting, lambda item: id(item.workload)):
        waiting = list(group)
        first, last, short = waiting[0].replica, waiting[-1].replica, waiting[0].shortfall
        which = f"replica {first} waits" if first == last else f"replicas {first}-{last} wait"
        lines.append(f"{_name(waiting[0])}: {which}: {short.reason}: {short.message}")
    if closed := Counter(gpu.health.state for gpu in plan.gpus if gpu.health.state != "Healthy"):
        states = ", ".join(f"{count} {state}" for state, count in sorted(closed.items()))
        lines.append(f"GPUs that take no new replica: {states}.")
    recorded = sum(gpu.spec.source == "Recorded" for gpu in plan.gpus)
    gpus = f"{len(plan.gpus)} GPU{'s' * (len(plan.gpus) != 1)}" + f" ({recorded} recorded)" * bool(recorded)
    lines.append(f"{len(plan.placed)} placed and {len(plan.waiting)} waiting, on {gpus}.")
    if not plan.gpus:
        lines.append("Add GPUs with -f FILE, from `floorplan probe -o yaml`, or with --recorded h100-a.")
    print("\n".join(map(printable, lines)))

    if draw:
        planned: dict[str, list[tuple[str, Share]]] = defaultdict(list)
        for item in plan.placed:
            for gpu, share in item.parts:
                planned[gpu.name].append((f"{_name(item)} replica {item.replica}", share))
        print()
        print_text(die_map([die_of(gpu, planned[gpu.name]) for gpu in plan.gpus]))


def _name(item: Placed | Waiting) -> str:
    return f"{item.workload.namespace}/{item.workload.name}"
