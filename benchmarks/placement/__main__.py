"""Placement benchmarks on recorded chips. They need no GPU and no cluster, and write Markdown tables."""

import argparse
import os
import platform
import re
from pathlib import Path

from benchmarks.placement import decisions, gaps, packing, scaling

REPORTS = {
    "decisions": decisions.report,
    "scaling": scaling.report,
    "packing": packing.report,
    "gaps": gaps.report,
}


def machine() -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    setting = f"Python {platform.python_version()} and a load average of {os.getloadavg()[0]:.0f}"
    return f"Measured on {os.cpu_count()} cores of {names[0]}, with {setting}."


parser = argparse.ArgumentParser(prog="python -m benchmarks.placement", description=__doc__)
parser.add_argument("only", nargs="?", choices=REPORTS, help="run just this one")
parser.add_argument("--quick", action="store_true", help="tiny fleets, to check that it runs; stores nothing")
parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results"))
arguments = parser.parse_args()
for name in [arguments.only] if arguments.only else REPORTS:
    text = "\n".join([*REPORTS[name](arguments.quick), "", machine(), ""])
    print(text, flush=True)
    if not arguments.quick:
        arguments.out.mkdir(parents=True, exist_ok=True)
        (arguments.out / f"{name}.md").write_text(text)
