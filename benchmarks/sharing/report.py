"""Tables and a plot from the benchmark's JSON. Figures are medians over the repeats, with their range."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.sharing.modes import MODES

Row = dict[str, Any]
Figure = Callable[[Row], float]

P99: Figure = lambda row: row["p99_ms"]  # noqa: E731
NEIGHBOURS: Figure = lambda row: sum(row["rates"][1:])  # noqa: E731


def _cases(results: dict[str, Any]) -> dict[tuple[str, str, str], dict[str, list[Row]]]:
    cases: dict[tuple[str, str, str], dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in results["rows"]:
        if "rates" in row:
            cases[row["scenario"], row["first"], row["others"]][row["mode"]].append(row)
    return cases


def _spread(rows: list[Row], figure: Figure) -> str:
    values = [figure(row) for row in rows]
    if not any(values):
        return ""
    digits = 0 if median(values) >= 100 else 2
    return f"{median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def tables(results: dict[str, Any]) -> str:
    figures: dict[str, tuple[bool, Figure]] = {
        "First tenant's p99, ms": (False, P99),
        "First tenant's steps a second": (False, lambda row: row["rates"][0]),
        "Neighbours' steps a second, together": (False, NEIGHBOURS),
        "SM clock, MHz": (False, lambda row: row["megahertz"]),
        "Power, W": (False, lambda row: row["watts"]),
        "Slowest tenant's steps a second": (True, lambda row: min(row["rates"])),
        "Fastest tenant's steps a second": (True, lambda row: max(row["rates"])),
    }
    lines = [
        f"{row['scenario']} {row['mode']}: {row['tenant']}" for row in results["rows"] if "tenant" in row
    ]
    for title, (clustered, figure) in figures.items():
        lines += ["", f"| {title} | {' | '.join(MODES)} |", "|---" * (len(MODES) + 1) + "|"]
        for (scenario, first, others), modes in _cases(results).items():
            cells = [_spread(modes[mode], figure) for mode in MODES]
            if first.startswith("cluster") == clustered and any(cells):
                lines.append(f"| {scenario}: {first} beside {others} | {' | '.join(cells)} |")
    return "\n".join(lines)


def plot(results: dict[str, Any], path: Path) -> None:
    """Latency against the neighbours' throughput: the lower right corner is best."""
    from matplotlib.figure import Figure as Canvas
    from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

    cases = {
        key: modes
        for key, modes in _cases(results).items()
        if key[1].startswith("decode") and key[2] != "idle"
    }
    rows = (len(cases) + 2) // 3
    canvas = Canvas(figsize=(12, 1 + 2.6 * rows), layout="constrained")
    canvas.suptitle(f"{results['gpu']['product']}: one point a repeat; lower right is better")
    for index, ((scenario, first, others), modes) in enumerate(cases.items()):
        axes = canvas.add_subplot(rows, 3, index + 1)
        for number, (mode, marker) in enumerate(zip(MODES, "sv^Do", strict=True)):
            points = list(map(NEIGHBOURS, modes[mode])), list(map(P99, modes[mode]))
            axes.scatter(*points, marker=marker, color=f"C{number}", alpha=0.7, label=mode)
        axes.set(title=f"{scenario}: {first} beside {others}", yscale="log")
        axes.set(xlabel="neighbours' steps a second", ylabel="p99, ms")
        axes.set(xlim=(0, 1.05 * axes.get_xlim()[1]), ylim=(1, max(10, axes.get_ylim()[1])))
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
        if not index:
            canvas.legend(loc="outside lower center", ncols=len(MODES))
    canvas.savefig(path, dpi=90)
