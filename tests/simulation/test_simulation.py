"""A quick, fixed set of schedules, and proof that they can fail."""

import pytest

from airflow_jobgrid.controller.driver import Driver
from airflow_jobgrid.ledger import targets
from tests.simulation.world import play


@pytest.mark.parametrize("first", [0, 50])
def test_the_promises_hold(first, tmp_path):
    play(range(first, first + 50), tmp_path)


def launch_before_recording(monkeypatch):
    admit = Driver._admit

    def admit_and_launch(driver, tx, actions):
        admit(driver, tx, actions)
        for name in actions.launch:
            launch = driver._dispatcher.describe(name, driver._live[name], driver._secrets)
            driver._backend._cluster.accept(launch)

    monkeypatch.setattr(Driver, "_admit", admit_and_launch)


def leave_out_fencing(monkeypatch):
    monkeypatch.setattr(targets, "fence", lambda tx, lease: targets.get(tx, lease.target))


def accept_stale_results(monkeypatch):
    record = Driver._record

    def record_by_job(driver, tx, reports, actions):
        latest = {name.rpartition("-")[0]: name for name in driver._live}
        by_job = {latest.get(name.rpartition("-")[0], name): report for name, report in reports.items()}
        record(driver, tx, by_job, actions)

    monkeypatch.setattr(Driver, "_record", record_by_job)


@pytest.mark.parametrize("plant", [launch_before_recording, leave_out_fencing, accept_stale_results])
def test_a_planted_fault_is_caught_with_its_seed(plant, monkeypatch, tmp_path):
    plant(monkeypatch)
    with pytest.raises(
        AssertionError, match=r"^(once|no orphans|true verdicts|nothing lost|counts): "
    ) as raised:
        play(range(300), tmp_path)
    assert "--first" in raised.value.__notes__[0]
