"""The tenants' figures on a host. It has no daemon, so each command settles them in the slots."""

import contextlib
import time
from collections.abc import Mapping
from pathlib import Path

from pydantic import TypeAdapter

from floorplan_core.api.topology import Share, TopologySpec
from floorplan_core.display.figures import TenantFigures
from floorplan_node.files import write_atomically
from floorplan_node.metering import Account, settle

_ACCOUNT_FILE = "account-v1.json"
_ACCOUNT = TypeAdapter(Account)


def settle_slots(gpu: TopologySpec, shares: Mapping[Path, Share]) -> dict[str, TenantFigures]:
    """By the slot's name. Call it whenever a tenant starts or ends, so that loans go to the right lender."""
    slots = {slot.name: slot for slot in shares}
    accounts = {}
    for name, slot in slots.items():
        with contextlib.suppress(OSError, ValueError):
            accounts[name] = _ACCOUNT.validate_json((slot / _ACCOUNT_FILE).read_bytes())
    accounts = settle(
        gpu, {name: shares[slot] for name, slot in slots.items()}, slots, accounts, time.monotonic()
    )
    for name, account in accounts.items():
        write_atomically(slots[name] / _ACCOUNT_FILE, _ACCOUNT.dump_json(account), durable=False)
    return {name: account.figures for name, account in accounts.items()}
