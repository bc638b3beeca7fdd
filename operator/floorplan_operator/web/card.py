"""One GPU as a die map."""

from floorplan_core.api.quantity import format_bytes
from floorplan_core.api.topology import GPUTopology
from floorplan_core.display.die import Die, DieSide, Row, Tenant, die_of, sm_ranges
from floorplan_core.display.figures import GpuFigures
from floorplan_operator.web.markup import Html, table, tag

# The classes t0 to t7 of style.css.
_COLOURS = 8


def card(gpu: GPUTopology, figures: GpuFigures | None = None) -> Html:
    die, spec, health = die_of(gpu, figures=figures), gpu.spec, gpu.health
    healthy = health.state == "Healthy"
    facts = [spec.product, f"driver {spec.driver_version}", spec.fingerprint]
    recorded = tag(
        "span", "Recorded", class_="badge", title="Replayed from a file, not measured on this node"
    )
    parts = [
        tag(
            "header",
            tag("h3", gpu.name),
            recorded if spec.source == "Recorded" else None,
            tag("span", health.state, class_="badge good" if healthy else "badge bad"),
        ),
        tag("p", " · ".join(filter(None, facts)), class_="quiet"),
    ]
    if remark := ": ".join(filter(None, (health.reason, health.message))):
        parts.append(tag("p", remark, class_="remark" if healthy else "remark bad"))
    if die.sides:
        parts.append(tag("p", die.free))
        parts += [tag("p", load, class_="load")] if (load := die.figures.load()) else []
        sides = (_side(die, side) for side in die.sides)
        parts.append(tag("div", *sides, class_="die", role="img", aria_label=f"Die map: {die.free}"))
    if die.tenants:
        parts.append(table(["Tenant", "SMs", "Sides", "Memory", "Profile"], list(map(_legend, die.tenants))))
    activity = [(tenant, [*tenant.figures.cells(), tenant.terms]) for tenant in die.tenants]
    rows: list[list[object]] = [[mark(t, t.name), *cells] for t, cells in activity if any(cells)]
    if rows:
        parts.append(table(["Tenant", "Busy", "Borrowed", "Lent", "Terms"], rows))
    return tag("article", *parts, id=gpu.name)


def _side(die: Die, side: DieSide) -> Html:
    heading = tag("h4", f"Side {side.number} ", tag("span", f"{side.sms} SMs", class_="quiet"))
    return tag("div", heading, *(_row(die, row) for row in side.rows), class_="side")


def _row(die: Die, row: Row) -> Html:
    runs = (
        tag(
            "span",
            *(_cell(sm, die.holder.get(sm)) for sm in run.sms),
            class_="run lone" if run.lone else "run",
        )
        for run in row.runs
    )
    return tag("div", tag("span", row.label, class_="label"), *runs, class_="row")


def _cell(sm: int, tenant: Tenant | None) -> Html:
    return mark(tenant, f"SM {sm}: {tenant.name if tenant else 'free'}")


def mark(tenant: Tenant | None, title: str = "") -> Html:
    if tenant is None:
        return tag("b", class_="sm", title=title)
    return tag("b", tenant.symbol, class_=f"sm t{tenant.number % _COLOURS}", title=title)


def _legend(tenant: Tenant) -> list[object]:
    share = tenant.share
    return [
        tag("span", mark(tenant), " ", tenant.name),
        tag("span", len(share.sms), title=sm_ranges(share.sms)),
        tenant.per_side,
        format_bytes(share.memory_bytes),
        tenant.profile,
    ]
