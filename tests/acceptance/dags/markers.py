from pathlib import Path

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, Asset, AssetWatcher
from kit import scenario

from airflow_jobgrid import StatusMarkerSensor, StatusMarkerTrigger

WATCHED = Path(__file__).parent.parent / "watched"


def wait(task_id, folder, **arguments):
    StatusMarkerSensor(task_id=task_id, url="{{ dag_run.conf.url }}/" + folder, **arguments)


with scenario("markers"):
    wait("succeeds", "good/", newer_than="{{ dag_run.run_after }}")
    wait("fails", "bad", retries=2)
    wait("fails_softly", "bad", soft_fail=True)
    wait("is_stopped", "stopped", on_cancel="skip")
    wait("times_out", "never", timeout=5, retries=2)
    wait("reschedules", "named", success="_SUCCESS", mode="reschedule", poke_interval=10)

trigger = StatusMarkerTrigger(str(WATCHED), children=True, success="_SUCCESS", newer_than=0, poke_interval=1)
with DAG("markers_watched", schedule=[Asset("watched", watchers=[AssetWatcher("ended", trigger=trigger)])]):
    EmptyOperator(task_id="nothing")
