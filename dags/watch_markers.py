"""Start a run for each export that lands. Run `await_markers` to make one."""

from airflow.sdk import Asset, AssetWatcher, dag, task

from airflow_jobgrid import StatusMarkerTrigger

EXPORTS = "/tmp/jobgrid-examples/exports"

landed = StatusMarkerTrigger(EXPORTS, children=True, success="_SUCCESS")
exports = Asset("example_exports", watchers=[AssetWatcher(name="landed", trigger=landed)])


@dag(schedule=[exports], tags=["jobgrid"], doc_md=__doc__)
def watch_markers():
    @task
    def announce(triggering_asset_events=None):
        for event in triggering_asset_events[exports]:
            print(f"{event.extra['payload']['url']} has landed")

    announce()


watch_markers()
