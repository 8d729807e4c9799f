import asyncio
import time
from unittest.mock import ANY

import pytest

from airflow_jobgrid import Job, JobGridHook, LocalPool, settings
from airflow_jobgrid.triggers import SubmissionTrigger
from airflow_jobgrid.triggers.ledgers import open_ledger


@pytest.fixture
def hook(monkeypatch, ledger_url):
    monkeypatch.setenv("AIRFLOW__JOBGRID__LEDGER_URL", ledger_url)
    monkeypatch.setenv("AIRFLOW__JOBGRID__MIN_DEFERRAL", "0")
    return JobGridHook(LocalPool())


async def fire(trigger):
    return (await anext(trigger.run())).payload


def test_each_trigger_fires_for_its_own_submission(hook):
    ledger_id = settings.open_ledger().id
    first, second = (hook.submit(Job(command=["true"])) for _ in range(2))

    async def scenario():
        waits = [asyncio.create_task(fire(SubmissionTrigger(ledger_id, id_))) for id_ in (first, second)]
        await asyncio.to_thread(hook.cancel, submission=second)
        assert await waits[1] == {"ledger_id": ledger_id, "submission_id": second, "place": ANY}
        assert not waits[0].done()
        await asyncio.to_thread(hook.cancel, submission=first)
        assert (await waits[0])["submission_id"] == first

    asyncio.run(scenario())


def test_an_event_is_held_until_the_task_has_been_deferred_for_min_deferral(hook, monkeypatch):
    monkeypatch.setenv("AIRFLOW__JOBGRID__MIN_DEFERRAL", "2s")
    hook.cancel(submission=(submission := hook.submit(Job(command=["true"]))))
    began = time.monotonic()
    asyncio.run(fire(SubmissionTrigger(settings.open_ledger().id, submission)))
    assert time.monotonic() - began >= 2


def test_a_triggerer_with_another_ledger_says_so_at_once(hook):
    event = asyncio.run(fire(SubmissionTrigger("0123456789", 1)))
    assert "The jobs are in ledger 0123456789, but the triggerer opened ledger" in event["error"]


def test_triggers_that_start_together_get_one_ledger_and_so_one_poll(hook):
    async def open_many():
        return await asyncio.gather(*(open_ledger(None, None) for _ in range(6)))

    assert len(set(asyncio.run(open_many()))) == 1
