"""A check of the cache against the API server, which repairs it and tells a quiet watch from a deaf one.

The repair is needed even with healthy watches: when kopf lists again, it reports no deletion that it missed.
Listing thousands of objects delays the pods that wait, so a large kind is listed slowly, and less often while
its watch is seen to work.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from floorplan_core.kube.client import PAGE_SIZE, Kube, KubeError
from floorplan_operator.framework.reflector import fill_patiently
from floorplan_operator.framework.store import Key, Store, key_of, version_of
from floorplan_operator.framework.watches import Watches

log = logging.getLogger(__name__)

# In audits. The first silent miss only restarts the watches.
DEAF_AFTER = 2
UNREADY_AFTER = 3
DEAD_AFTER = 10
# A list of kopf's that is empty cannot be seen, so even a watch that works is checked now and then.
MOST_SKIPPED = 9
# After each page the audit rests for this many times what the page took, within a share of its period.
_REST, _LONGEST_REST = 5, 1 / 30


class Audit:
    def __init__(self, kube: Kube, stores: Sequence[Store[Any]], watches: Watches, period_s: float) -> None:
        self.last_contact = time.monotonic()
        self.repairs: Counter[str] = Counter()
        self._kube = kube
        self._stores = stores
        self._watches = watches
        self._period_s = period_s
        self._misses: dict[str, tuple[int, int]] = {}
        """For each kind, how many audits found changes missed since its watch had delivered this many."""
        self._last_seen: dict[str, tuple[int, int]] = {}
        """For each kind, how many changes and listed objects kopf had delivered at the last audit."""
        self._skipped: Counter[str] = Counter()

    def complaint(self, silent_audits: int) -> str | None:
        """What is wrong with the operator's hearing, allowing this many audits to go unanswered."""
        for kind, (heard, misses) in self._misses.items():
            if misses >= DEAF_AFTER and heard == self._watches.heard[kind]:
                return f"{kind} change, but their watch reports nothing"
        if (silence := time.monotonic() - self.last_contact) > silent_audits * self._period_s:
            return f"the API server has not listed the operator's objects for {silence:.0f} s"
        return None

    async def prime(self) -> None:
        """Fill the cache. No decision may come before, and kopf does not say when its lists are complete."""
        self.last_contact = time.monotonic()
        for store in self._stores:
            await fill_patiently(self._kube, store)
        self.last_contact = time.monotonic()

    async def run(self) -> None:
        grace_s = self._period_s / 6
        # The first audit comes early, for what was deleted between `prime` and kopf's own lists.
        await asyncio.sleep(grace_s)
        while True:
            try:
                heard = self._watches.heard.copy()
                due = [store for store in self._stores if self._is_due(store)]
                findings = [(store, await self._compare(store)) for store in due]
                self.last_contact = time.monotonic()
                await asyncio.sleep(grace_s)
                for store, differences in findings:
                    await self._repair(store, differences, heard[store.resource.plural])
            except KubeError as error:
                log.warning("The cache could not be checked: %s", error)
                self._last_seen.clear()
            await asyncio.sleep(self._period_s - grace_s)

    def _is_due(self, store: Store[Any]) -> bool:
        """A watch that has delivered changes, with no new list in between, has missed none before them."""
        kind, watches = store.resource.plural, self._watches
        now = watches.heard[kind], watches.listed[kind]
        heard, listed = self._last_seen.get(kind, now)
        self._last_seen[kind] = now
        unbroken = watches.heard[kind] > heard and watches.listed[kind] == listed
        skip = unbroken and len(store.versions) > PAGE_SIZE and self._skipped[kind] < MOST_SKIPPED
        self._skipped[kind] = self._skipped[kind] + 1 if skip else 0
        return not skip

    async def _compare(self, store: Store[Any]) -> dict[Key, int]:
        """The objects of which the cache is behind, each with a version that it should reach."""
        listed: dict[Key, int] = {}
        asked = time.monotonic()
        async for page in self._kube.pages(store.resource, labels=store.labels, metadata_only=True):
            listed |= {key_of(body): version_of(body) for body in page["items"]}
            self.last_contact = time.monotonic()
            if page["metadata"].get("continue"):
                await asyncio.sleep(min(_REST * (self.last_contact - asked), _LONGEST_REST * self._period_s))
            asked = time.monotonic()
        vanished = dict.fromkeys(store.versions.keys() - listed.keys(), version_of(page))
        return {key: version for key, version in (listed | vanished).items() if not store.knows(key, version)}

    async def _repair(self, store: Store[Any], differences: dict[Key, int], heard: int) -> None:
        kind, missed = store.resource.plural, 0
        for key, version in differences.items():
            if key in store.versions and store.knows(key, version):
                continue
            known = store.versions.get(key)
            body = await self._kube.find(store.resource, key[1], namespace=key[0])
            if body and store.selects(body):
                store.put(body)
            elif key in store.versions:
                store.drop(key, version_of(body) if body else version)
            missed += store.versions.get(key) != known
        store.forget_old_tombstones()
        self.repairs[kind] += missed
        if missed and self._watches.heard[kind] == heard:
            before, misses = self._misses.get(kind, (heard, 0))
            self._misses[kind] = heard, (misses if before == heard else 0) + 1
            log.warning("The watch of %s missed %d changes in silence, and starts again", kind, missed)
            self._watches.restart()
