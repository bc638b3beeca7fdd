"""kopf's thread, with a stand-in for kopf that fails on cue."""

import asyncio

import kopf

from floorplan_operator.framework.watches import Watches


def test_a_request_that_a_restart_cuts_off_is_no_error_but_one_that_fails_before_is(monkeypatch, caplog):
    async def fail(message):
        raise ConnectionError(message)

    async def scenario():
        watches = Watches(kube=None, stores=[])

        async def operator(**_):
            asyncio.ensure_future(fail("while running"))  # noqa: RUF006
            await asyncio.sleep(0.01)
            watches.restart()
            asyncio.ensure_future(fail("while stopping"))  # noqa: RUF006
            await asyncio.sleep(0.01)

        monkeypatch.setattr(kopf, "operator", operator)
        await watches._run_kopf()

    asyncio.run(scenario())
    assert [str(record.exc_info[1]) for record in caplog.records] == ["while running"]
