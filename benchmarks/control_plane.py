"""Many pods through the lab's real API server: a controller against a plain script with the same requests.

No scheduler or kubelet sees them. Another process marks each pod as succeeded once its gate is open.
"""

import argparse
import json
import multiprocessing
import os
import signal
import ssl
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import urllib3

from airflow_jobgrid.backends.kubernetes.api import PAGE_SIZE
from benchmarks.harness import compare, scratch_folder
from scripts.local_airflow import wait_until
from tests.backends.site import Site
from tests.support.kubernetes import BUSYBOX, Namespace, start_cluster, stop_cluster

AT_ONCE, THREADS = 200, 16  # as the backend has them
MAIN_PID = os.getpid()
UNSCHEDULED = {"schedulerName": "nobody", "automountServiceAccountToken": False}


class Pods:
    def __init__(self, cluster, namespace, token):
        self._url = f"{cluster.server}/api/v1/namespaces/{namespace}/pods"
        self._pool = urllib3.PoolManager(
            maxsize=64, ssl_context=ssl.create_default_context(cafile=cluster.authority)
        )
        self._token = token

    def call(self, method, path="", body=None, **options):
        kind = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": kind}
        reply = self._pool.request(
            method, self._url + path, body=body and json.dumps(body), headers=headers, **options
        )
        if reply.status >= 300:  # An error in a thread would only leave the others waiting.
            print(f"{method} {path}: {reply.data}", file=sys.stderr)
            os.kill(MAIN_PID, signal.SIGINT)
        return reply

    def changes(self):
        """The server closes a watch that falls behind. A new one begins with all pods."""
        while True:
            for line in self.call("GET", "?watch=1", preload_content=False):
                if (event := json.loads(line))["type"] in {"ADDED", "MODIFIED"}:
                    yield event["object"]


def stand_in_for_nodes(pods):
    now, seen = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"), set()
    state = {"terminated": {"exitCode": 0, "reason": "Completed", "startedAt": now, "finishedAt": now}}
    container = {
        "name": "main",
        "image": BUSYBOX,
        "imageID": "",
        "ready": False,
        "restartCount": 0,
        "state": state,
    }
    status = {"status": {"phase": "Succeeded", "startTime": now, "containerStatuses": [container]}}
    with ThreadPoolExecutor(THREADS) as threads:
        for pod in pods.changes():
            if not pod["spec"].get("schedulingGates") and (name := pod["metadata"]["name"]) not in seen:
                seen.add(name)
                threads.submit(pods.call, "PATCH", f"/{name}/status", status)


def run_script(pods, count):
    room, threads, finished = threading.Semaphore(AT_ONCE), ThreadPoolExecutor(THREADS), []
    spec = {**UNSCHEDULED, "restartPolicy": "Never", "schedulingGates": [{"name": "gate"}]}
    spec["containers"] = [{"name": "main", "image": BUSYBOX, "command": ["true"]}]

    def start(name):
        pods.call("POST", "", {"metadata": {"name": name}, "spec": spec})
        pods.call(
            "PATCH", f"/{name}", {"metadata": {"finalizers": ["a.test/b"]}, "spec": {"schedulingGates": None}}
        )

    def finish(name):
        pods.call("GET", f"/{name}/log")
        pods.call("PATCH", f"/{name}", {"metadata": {"labels": {"released": "true"}, "finalizers": None}})
        finished.append(name)

    def follow():
        seen, changes = set(), pods.changes()
        while len(seen) < count:
            pod = next(changes)
            if pod["status"]["phase"] == "Succeeded" and (name := pod["metadata"]["name"]) not in seen:
                seen.add(name)
                threads.submit(finish, name)
                room.release()

    def create_all():
        for number in range(count):
            room.acquire()
            threads.submit(start, f"pod-{number}")

    for work in (follow, create_all):
        threading.Thread(target=work, daemon=True).start()
    while True:  # The cluster collects some pods itself, so counting our deletions would never end.
        is_last = len(finished) == count
        if len(pods.call("DELETE", f"?labelSelector=released&limit={PAGE_SIZE}").json()["items"]) < PAGE_SIZE:
            if is_last:
                return
            time.sleep(1)


def run_controller(namespace, folder, count):
    site = Site(
        namespace.backend(overrides={"spec": UNSCHEDULED}), folder, namespace.connections, image=BUSYBOX
    )
    site.start_controller()
    task = site.submit(items=count, command=["true"])
    wait_until(
        lambda: f"{count:,} of {count:,} jobs done" in task.log, lambda: task.log, timeout=3600, pause=1
    )
    site.stop_controller()
    namespace.wait_until_empty()
    assert f"{count:,} succeeded" in task.log, task.log


def timed(cluster, run):
    namespace = Namespace(cluster)
    pods = Pods(cluster, namespace.name, cluster.token)
    nodes = multiprocessing.get_context("fork").Process(target=stand_in_for_nodes, args=(pods,))
    nodes.start()
    try:
        started = time.monotonic()
        run(namespace, Pods(cluster, namespace.name, namespace.token))
        return time.monotonic() - started
    finally:
        nodes.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pods", type=int, default=20_000)
    count = parser.parse_args().pods
    with scratch_folder() as folder:
        try:
            cluster = start_cluster(folder)
            ours = timed(cluster, lambda namespace, _: run_controller(namespace, folder, count))
            print(f"{count:,} pods: the controller {count / ours:.1f} a second", flush=True)
            plain = timed(cluster, lambda _, pods: run_script(pods, count))
        finally:
            stop_cluster(folder)
    print(f"{count:,} pods: the script {count / plain:.1f} a second")
    return not compare("rate, over the script's", plain / ours, at_least=0.5)


if __name__ == "__main__":
    sys.exit(main())
