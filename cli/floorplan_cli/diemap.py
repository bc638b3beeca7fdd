"""The die map, as text for a terminal."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest

from rich.console import Console
from rich.text import Text

from floorplan_core.api.fingerprint import fingerprint
from floorplan_core.api.quantity import format_bytes
from floorplan_core.api.topology import GPUTopology
from floorplan_core.display.die import Die, DieSide, Row, Tenant, die_of, sm_ranges
from floorplan_core.display.figures import GpuFigures

_COLOURS = ("cyan", "yellow", "green", "magenta", "blue", "red")
_FREE = "."
_KEY = f"One character is one SM: a letter is a tenant, {_FREE} is free, and ( ) is a lone pair."


def render(
    gpus: Iterable[GPUTopology], figures: Mapping[str, GpuFigures] | None = None, *, ids: bool = False
) -> Text:
    """Each GPU's sides, GPCs and tenants. `.plain` has the same without colour."""
    return die_map([die_of(gpu, figures=(figures or {}).get(gpu.name)) for gpu in gpus], ids=ids)


def die_map(dies: Sequence[Die], *, ids: bool = False) -> Text:
    lines = [line for die in dies for line in (*_die_lines(die, ids), Text())]
    return Text("\n").join([*lines, Text(_KEY, "dim")])


def print_text(text: Text) -> None:
    Console(soft_wrap=True).print(text)


def printable(text: str) -> str:
    """Text from an object, with an escape for whatever the terminal would obey or could not show."""
    if not text.isprintable():
        text = "".join(mark if mark.isprintable() else ascii(mark)[1:-1] for mark in text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _die_lines(die: Die, ids: bool) -> list[Text]:
    spec, health = die.spec, die.health
    facts = [spec.product, *([spec.fingerprint or fingerprint(spec)] if die.sides else []), spec.source]
    lines = [Text.assemble((die.name, "bold"), "  ", printable("  ".join(facts)))]
    if health.state != "Healthy" or health.reason:
        detail = ": ".join(filter(None, (health.state, health.reason, health.message)))
        lines.append(Text(printable(detail), "yellow" if health.state == "Healthy" else "red"))
    if not die.sides:
        return lines
    lines += map(Text, filter(None, (die.free, die.figures.load())))

    blocks = [_side_lines(die, side) for side in die.sides]
    width = max(map(len, blocks[0])) + 4
    for left, *right in zip_longest(*blocks, fillvalue=Text()):
        gap = " " * (width - len(left)) if any(right) else ""
        lines.append(Text.assemble("  ", left, gap, *right))

    legend = [
        [
            t.name,
            f"{len(t.share.sms)} SMs ({t.per_side})",
            format_bytes(t.share.memory_bytes),
            t.profile,
        ]
        for t in die.tenants
    ]
    for tenant, line in zip(die.tenants, columns(legend), strict=True):
        lines.append(Text.assemble("  ", _mark(tenant), "  ", line))
        labelled = zip(("busy", "borrowed", "lent"), tenant.figures.cells(), strict=True)
        if remarks := [
            *filter(None, [tenant.terms]),
            *(f"{label} {cell}" for label, cell in labelled if cell),
        ]:
            lines.append(Text(f"     {'; '.join(remarks)}"))
        if ids:
            lines.append(Text(f"     SMs {sm_ranges(tenant.share.sms)}"))
    return lines


def _side_lines(die: Die, side: DieSide) -> list[Text]:
    heading = Text(f"Side {side.number}: {side.sms} SMs", "bold")
    return [heading, *(_row_line(die, row) for row in side.rows)]


def _row_line(die: Die, row: Row) -> Text:
    line = Text(f"{row.label:<6}")
    for run in row.runs:
        marks = [_mark(die.holder.get(sm)) for sm in run.sms]
        line += Text.assemble(" (", *marks, ")") if run.lone else Text.assemble(" ", *marks)
    return line


def _mark(tenant: Tenant | None) -> tuple[str, str]:
    return (tenant.symbol, f"bold {_COLOURS[tenant.number % len(_COLOURS)]}") if tenant else (_FREE, "dim")
