"""kopf's part: watch every kind that the cache holds, and hand the events to the operator's loop.

kopf runs on a thread of its own. It cancels every task of its loop when it stops, and here it must be able to
stop and start again, on a broken stream, while the controller goes on.
"""

import asyncio
import itertools
import logging
import threading
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, cast

import kopf

from floorplan_core.kube.client import PAGE_SIZE, Kube, Object
from floorplan_operator.framework.store import Store

log = logging.getLogger(__name__)

_RESTART_DELAY_S = 2.0


class _NoDiffs(kopf.DiffBaseStorage):
    """`on.event` needs no diffs, but kopf would copy and compare every object to make them."""

    def build(self, **_: Any) -> Any:
        return None

    def fetch(self, **_: Any) -> None:
        return None

    def store(self, **_: Any) -> None:
        return None


class Watches:
    def __init__(self, kube: Kube, stores: Sequence[Store[Any]]) -> None:
        self.heard: Counter[str] = Counter()
        """Changes that have come from each kind's watch, not counting its lists."""
        self.listed: Counter[str] = Counter()
        """Objects that have come from those lists."""
        self.running = False
        """Whether kopf has delivered anything since it last started. There is always a Namespace to list."""
        self._kube = kube
        self._stores = stores
        self._loop = asyncio.get_running_loop()
        self._interrupt = threading.Event()
        self._stopped = False
        self._thread = threading.Thread(target=self._keep_running, name="kopf", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def restart(self) -> None:
        self._interrupt.set()

    def stop(self) -> None:
        self._stopped = True
        self._interrupt.set()

    def _keep_running(self) -> None:
        while not self._stopped:
            self._interrupt.clear()
            try:
                asyncio.run(self._run_kopf())
            except Exception as error:
                log.warning("The watches broke, and start again: %r", error)
            self.running = False
            time.sleep(_RESTART_DELAY_S)

    def _report(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """When kopf stops, it closes its connections under requests for which nothing waits any more."""
        if not self._interrupt.is_set() and not loop.is_closed():
            loop.default_exception_handler(context)

    async def _run_kopf(self) -> None:
        asyncio.get_running_loop().set_exception_handler(self._report)
        registry, settings = kopf.OperatorRegistry(), kopf.OperatorSettings()
        settings.posting.enabled = False
        settings.scanning.disabled = True
        settings.process.ultimate_exiting_timeout = None
        settings.persistence.diffbase_storage = _NoDiffs()
        settings.queueing.idle_timeout = 0.1
        settings.networking.error_backoffs = itertools.repeat(2.0)
        settings.networking.connect_timeout = 10
        settings.watching.server_timeout = 300
        settings.watching.client_timeout = 330
        settings.watching.chunk_size = PAGE_SIZE
        kopf.on.login(registry=registry)(self._login)
        for store in self._stores:
            self._register(store, registry, settings)
        await kopf.operator(
            registry=registry,
            settings=settings,
            standalone=True,
            clusterwide=True,
            stop_flag=self._interrupt,
            # kopf would look the user up, which fails for a uid with no passwd entry.
            identity=cast(Any, "floorplan-operator"),
        )

    def _register(
        self, store: Store[Any], registry: kopf.OperatorRegistry, settings: kopf.OperatorSettings
    ) -> None:
        group, _, version = store.resource.api_version.rpartition("/")
        kind = group, version, store.resource.plural
        if store.labels:
            settings.watching.label_selectors[kind] = store.labels

        @kopf.on.event(*kind, id=store.resource.plural, registry=registry)
        async def hand_over(event: kopf.RawEvent, **_: Any) -> None:
            self.running = True
            if not self._stopped:
                self._loop.call_soon_threadsafe(self._apply, store, event["type"], dict(event["object"]))

    def _apply(self, store: Store[Any], change: str | None, body: Object) -> None:
        (self.heard if change else self.listed)[store.resource.plural] += 1
        store.apply(change, body)

    async def _login(self, **_: Any) -> kopf.ConnectionInfo:
        """The controller's own credentials. kopf asks again when a rotated token is refused."""
        configuration = self._kube.configuration
        header = await configuration.get_api_key_with_prefix("BearerToken", alias="authorization")
        return kopf.ConnectionInfo(
            server=self._kube.server,
            ca_path=configuration.ssl_ca_cert,
            insecure=not configuration.verify_ssl,
            certificate_path=configuration.cert_file,
            private_key_path=configuration.key_file,
            token=header.split()[-1] if header else None,
            proxy_url=configuration.proxy,
        )
