"""Which kinds each audit lists. The real API server's part is in test_process.py."""

import asyncio
from collections import Counter
from types import SimpleNamespace

import pytest

from floorplan_core.kube.client import NAMESPACES, PAGE_SIZE, PODS, KubeError
from floorplan_operator.framework.audit import MOST_SKIPPED, Audit
from floorplan_operator.framework.store import Store


class Finished(Exception):
    pass


def audits(count, between, pods=PAGE_SIZE + 1):
    """Those that listed the pods, and the pods left in the cache. `between` is called during each audit."""
    bodies = [{"metadata": {"name": str(n), "resourceVersion": "1"}} for n in range(pods)]
    world = SimpleNamespace(heard=Counter(), listed=Counter(), restart=lambda: None, bodies=bodies)
    stores = [Store(kind, lambda *_: 0, lambda *_: None) for kind in (NAMESPACES, PODS)]
    for body in bodies:
        stores[1].put(body)
    number, listing = -1, []

    async def pages(resource, **_):
        nonlocal number
        if resource is PODS:
            listing.append(number)
        elif (number := number + 1) == count:
            raise Finished
        else:
            between(number, world)
        yield {"metadata": {"resourceVersion": "2"}, "items": bodies if resource is PODS else []}

    async def find(*_, **__):
        return None

    with pytest.raises(Finished):
        asyncio.run(Audit(SimpleNamespace(pages=pages, find=find), stores, world, 1e-4).run())
    return listing, len(stores[1].records)


def busy(number, world):
    world.heard["pods"] += 1


def test_a_large_kind_whose_watch_works_is_listed_only_now_and_then():
    assert audits(25, busy)[0] == [0, MOST_SKIPPED + 1, 2 * MOST_SKIPPED + 2]


def test_a_small_kind_is_listed_every_time():
    assert audits(3, busy, pods=PAGE_SIZE)[0] == [0, 1, 2]


def test_a_watch_that_falls_silent_is_checked_at_every_audit_from_the_next():
    assert audits(6, lambda number, world: number < 2 and busy(number, world))[0] == [0, 3, 4, 5]


def test_a_deletion_that_a_new_list_hid_is_repaired_by_the_next_audit():
    def relist(number, world):
        busy(number, world)
        if number == 2:
            world.bodies.pop()
            world.listed["pods"] += len(world.bodies)

    assert audits(4, relist) == ([0, 3], PAGE_SIZE)


def test_an_audit_that_fails_is_made_up_for():
    def fail_once(number, world):
        busy(number, world)
        if number == 0:
            raise KubeError("GET", 0, "Unreachable", "no answer")

    assert audits(3, fail_once)[0] == [1]
