"""The manual's tables, against the code and the stored results that they describe."""

import json
import re

import pytest
import yaml

from benchmarks.local import report as local
from benchmarks.sharing import report as sharing
from testbed.controlplane import CHART
from testbed.shell import REPOSITORY
from tests.manual.pages import DOCS


def page(name):
    return (DOCS / name).read_text()


def first_cells(text):
    """The code spans of each table row's first cell."""
    return [re.findall(r"`([^`]+)`", cell) for cell in re.findall(r"(?m)^\| (`[^|]*)", text)]


def source(*folders):
    files = (file for folder in folders for file in (REPOSITORY / folder).rglob("*"))
    return "".join(file.read_text() for file in files if file.suffix in (".py", ".c"))


def test_the_table_of_chart_values_has_every_value_and_no_other():
    def paths(values, prefix=""):
        for key, value in values.items():
            if isinstance(value, dict) and value and key != "resources":
                yield from paths(value, f"{prefix}{key}.")
            else:
                yield prefix + key

    values = yaml.safe_load((CHART / "values.yaml").read_text())
    del values["defaults"]
    tabled = {name for row in first_cells(page("reference/chart-values.md")) for name in row}
    assert tabled == {*paths(values), "global.imageRegistry"}


def test_the_table_of_alerts_has_each_with_its_delay():
    (group,) = yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"]
    tabled = re.findall(r"(?m)^\| `(Floorplan\w+)` \|.*\| (\d+) min \|", page("reference/metrics.md"))
    assert {name: f"{minutes}m" for name, minutes in tabled} == {r["alert"]: r["for"] for r in group["rules"]}


def test_every_reason_and_message_to_look_up_is_one_that_a_component_gives():
    code = source("core", "deviceplugin", "node", "operator", "prober", "runtime")
    quoted = [text for row in first_cells(page("guides/troubleshooting.md")) for text in row]
    pieces = [piece.strip() for text in quoted for piece in re.split(r"\.\.\.|\d+|FLOORPLAN_\w+", text)]
    assert len(pieces) > 30
    assert [piece for piece in pieces if piece not in code] == []


def stored(path):
    return json.loads((REPOSITORY / "benchmarks" / path).read_text())


def test_the_sharing_page_gives_the_stored_figures():
    shown = re.findall(r"[\d.]+ \([\d.]+-[\d.]+\)", page("benchmarks/sharing.md"))
    printed = sharing.tables(stored("sharing/results/sharing.json"))
    assert len(shown) > 100
    assert [figure for figure in shown if f" {figure} " not in printed] == []


def test_the_side_local_page_gives_the_stored_figures():
    printed = local.tables(stored("local/results/local.json")["rows"])
    assert re.search(r"(?s)\| Shape .*?\n\n", printed)[0] in page("benchmarks/side-local.md")


@pytest.mark.parametrize("name", ["decisions", "scaling", "packing", "gaps"])
def test_the_placement_page_gives_the_stored_figures(name):
    assert (REPOSITORY / f"benchmarks/placement/results/{name}.md").read_text() in page(
        "benchmarks/placement.md"
    )


def test_the_serving_page_gives_the_stored_figures():
    _, table = (REPOSITORY / "benchmarks/serving/results/cpu.md").read_text().split("\n\n")
    assert table in page("benchmarks/serving.md")


@pytest.mark.parametrize("name", ["operator", "operator-0.1", "workloads", "faults", "resizes"])
def test_the_fleet_page_gives_the_stored_figures(name):
    table = (REPOSITORY / f"benchmarks/fleet/results/{name}.md").read_text()
    _, *rows = re.findall(r"(?m)^\| (.*?) \| (.*?) \|", table)
    shown = [line.strip("| ").split(" | ") for line in page("benchmarks/fleet.md").splitlines()]
    assert len(rows) > 3
    assert [row for row in rows if not any(row[0] == cells[0] and row[1] in cells for cells in shown)] == []
