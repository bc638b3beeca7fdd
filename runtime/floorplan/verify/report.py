"""Runs the checks and prints them. Exits 0 if none failed, 1 if one did, and 2 if they could not run."""

from __future__ import annotations

import argparse
import json
import sys

from floorplan.verify.check import CannotCheck, Check


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="floorplan verify", description="Check placement, MPS and numerical results inside a partition."
    )
    parser.add_argument("--json", action="store_true", help="print the checks as JSON")
    parser.add_argument("--only", choices=["placement", "numerics"], help="run one kind of check")
    options = parser.parse_args(arguments)
    try:
        checks = _run(options.only)
    except CannotCheck as error:
        print(f"floorplan: {error}", file=sys.stderr)
        return 2

    passed = all(check.outcome != "failed" for check in checks)
    if options.json:
        print(json.dumps({"version": 1, "passed": passed, "checks": [check._asdict() for check in checks]}))
    else:
        for check in checks:
            print(f"{check.outcome.upper():8}{check.name:26}{check.detail}")
    return 0 if passed else 1


def _run(only: str | None) -> list[Check]:
    try:
        import torch
    except ImportError as error:
        raise CannotCheck(f"verify needs PyTorch: {error}") from error
    if not torch.cuda.is_available():
        raise CannotCheck(f"no GPU: PyTorch {torch.__version__} finds no CUDA device")

    from floorplan.verify.borrowing import check_loans, on_own_sms
    from floorplan.verify.numerics import check_numerics
    from floorplan.verify.placement import check_placement

    with on_own_sms():
        checks = [
            *(check_placement() if only != "numerics" else []),
            *(check_numerics() if only != "placement" else []),
        ]
    return [*checks, *check_loans(numerics=only != "placement")]
