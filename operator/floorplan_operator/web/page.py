"""The whole page, from the objects that the operator has cached."""

import base64
import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from floorplan_core.api.topology import GPUTopology
from floorplan_core.display.figures import GpuFigures
from floorplan_core.display.waiting import HEADINGS, Waiting, waiting_workload
from floorplan_operator.cache.namespaces import Usage
from floorplan_operator.web.card import card, mark
from floorplan_operator.web.markup import Html, table, tag

GPUS_PER_PAGE = 48
MOST_ROWS = 100

FiguresOf = Callable[[Collection[str]], Mapping[str, GpuFigures]]
"""Gives the figures of these nodes' GPUs, by name. It is asked only for the nodes on the page."""

_STYLE = Path(__file__).with_name("style.css").read_text(encoding="utf-8")
_STYLE_HASH = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()

HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; style-src 'sha256-{_STYLE_HASH}'; img-src data:;"
        " base-uri 'none'; form-action 'self'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def render_page(
    gpus: Iterable[GPUTopology],
    workloads: Iterable[Mapping[str, Any]],
    query: str = "",
    page: int = 1,
    usage: Sequence[Usage] = (),
    pods: Sequence[Waiting] = (),
    figures_of: FiguresOf = lambda nodes: {},
) -> str:
    """`workloads` are objects as the API server gives them. `query` keeps what mentions all of its words."""
    everything = sorted(gpus, key=lambda gpu: (gpu.spec.node, gpu.spec.index))
    waiting = sorted([*filter(None, map(waiting_workload, workloads)), *pods])
    query = query[:200]
    words = query.lower().split()

    def mentions(*texts: str | None) -> bool:
        joined = " ".join(filter(None, texts)).lower()
        return all(word in joined for word in words)

    shown = [gpu for gpu in everything if not words or mentions(*_searchable(gpu))]
    search = tag(
        "form",
        tag(
            "input",
            type="search",
            name="q",
            value=query,
            placeholder="Node, tenant, health",
            aria_label="Filter",
        ),
        tag("button", "Filter"),
        role="search",
    )
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", "Floorplan"),
        tag("link", rel="icon", href="data:,"),
        tag("style", Html(_STYLE)),
    )
    main = tag(
        "main",
        _totals(everything, waiting),
        _waiting_section([item for item in waiting if mentions(item.name, item.reason)]),
        _usage_section([use for use in usage if mentions(use.namespace)]),
        _gpu_section(shown, len(everything), query, page, figures_of),
    )
    body = tag("body", tag("header", tag("h1", "Floorplan"), search), main)
    return "<!doctype html>" + tag("html", head, body, lang="en")


def _searchable(gpu: GPUTopology) -> list[str | None]:
    spec = gpu.spec
    tenants = [f"{entry.namespace}/{name}" for entry in gpu.ledger for name in (entry.pod, entry.workload)]
    return [gpu.name, spec.product, spec.fingerprint, gpu.health.state, gpu.health.reason, *tenants]


def _totals(gpus: Sequence[GPUTopology], waiting: Sequence[Waiting]) -> Html:
    sms = sum(len(gpu.spec.sides()) for gpu in gpus)
    held = sum(len(entry.sms) for gpu in gpus for entry in gpu.ledger)
    # A pod with several GPUs is in the ledger of each.
    tenants = sum(not e.gpus or e.gpus[0] == gpu.spec.index for gpu in gpus for e in gpu.ledger)
    figures = {
        "GPUs healthy": f"{sum(gpu.health.state == 'Healthy' for gpu in gpus):,} of {len(gpus):,}",
        "SMs held": f"{held:,} of {sms:,}",
        "Tenants": f"{tenants:,}",
        "Replicas waiting": f"{sum(item.replicas for item in waiting):,}",
    }
    return tag("dl", *(tag("div", tag("dt", name), tag("dd", value)) for name, value in figures.items()))


def _waiting_section(waiting: Sequence[Waiting]) -> Html | None:
    if not waiting:
        return None
    rows: list[list[object]] = [list(item) for item in waiting[:MOST_ROWS]]
    hidden = len(waiting) - len(rows)
    return tag(
        "section",
        tag("h2", "Waiting"),
        table(HEADINGS, rows),
        tag("p", f"{hidden:,} more workloads wait; filter to see them.") if hidden else None,
        id="waiting",
    )


def _usage_section(usage: Sequence[Usage]) -> Html | None:
    if not usage:
        return None
    rows: list[list[object]] = [
        list(use.cells()) for use in sorted(usage, key=lambda use: -use.sms)[:MOST_ROWS]
    ]
    hidden = len(usage) - len(rows)
    return tag(
        "section",
        tag("h2", "Namespaces"),
        table(["Namespace", "SMs", "GPU memory", "SMs stranded by its memory"], rows),
        tag("p", f"{hidden:,} more namespaces hold less; filter to see them.") if hidden else None,
        id="namespaces",
    )


def _gpu_section(
    gpus: Sequence[GPUTopology], total: int, query: str, page: int, figures_of: FiguresOf
) -> Html:
    heading = tag("h2", "GPUs" if len(gpus) == total else f"GPUs: {len(gpus):,} of {total:,}")
    if not gpus:
        none = "No GPU has been published. `kubectl floorplan doctor` looks for the cause."
        return tag("section", heading, tag("p", "No GPU matches the filter." if total else none))
    last = -(-len(gpus) // GPUS_PER_PAGE)
    page = min(max(page, 1), last)

    def link(text: str, target: int) -> Html | None:
        # Relative, so that it works behind `kubectl proxy` and any other prefix.
        return (
            tag("a", text, href=f"?{urlencode({'q': query, 'page': target})}") if 0 < target <= last else None
        )

    pages = tag(
        "nav", link("Previous", page - 1), tag("span", f"Page {page} of {last}"), link("Next", page + 1)
    )
    key = tag(
        "p",
        "A cell is one SM, and a letter its tenant. ",
        mark(None),
        " is free, ",
        tag("span", mark(None), mark(None), class_="run lone"),
        " is a lone pair, and a run of eight in a GPC is an aligned group.",
        class_="quiet key",
    )
    drawn = gpus[(page - 1) * GPUS_PER_PAGE : page * GPUS_PER_PAGE]
    figures = figures_of({gpu.spec.node for gpu in drawn})
    cards = (card(gpu, figures.get(gpu.name)) for gpu in drawn)
    return tag("section", heading, key, tag("div", *cards, class_="cards"), pages if last > 1 else None)
