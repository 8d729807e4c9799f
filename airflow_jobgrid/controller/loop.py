"""The controller: a thread for each target whose lease it holds, the courier's, and one for each chore."""

from __future__ import annotations

import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress

from airflow_jobgrid.backends.base import BackendConfig, BackendContext
from airflow_jobgrid.backends.registry import config_class, load_config
from airflow_jobgrid.controller import threads
from airflow_jobgrid.controller.cleaning import Cleaner
from airflow_jobgrid.controller.courier import Courier
from airflow_jobgrid.controller.driver import Driver
from airflow_jobgrid.controller.metrics import send_gauges
from airflow_jobgrid.controller.surroundings import ControllerSettings, Metrics, Surroundings
from airflow_jobgrid.controller.sweep import sweep
from airflow_jobgrid.core.errors import JobGridError
from airflow_jobgrid.ledger import controllers, targets
from airflow_jobgrid.ledger.database import Ledger
from airflow_jobgrid.ledger.targets import Lease, LeaseLostError

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_OUTBOX_SECONDS = 1
_FIRST_CLEAN_SECONDS = 60  # soon, or a controller that is often restarted would never get to it
_LONGEST_BACKOFF_SECONDS = 10
_SHUTDOWN_SECONDS = 5


class Controller:
    def __init__(self, ledger: Ledger, surroundings: Surroundings, settings: ControllerSettings) -> None:
        self._ledger = ledger
        self._surroundings = surroundings
        self._settings = settings
        self._metrics = surroundings.metrics
        self._host = socket.gethostname()
        self._name = f"{self._host}:{os.getpid()}"
        self._drivers: dict[Lease, threading.Thread] = {}
        self._courier = Courier(ledger, surroundings)
        self._stopping = threading.Event()
        self._started_at = ledger.clock()
        self._sweep_error: str | None = None
        self._next_renewal = self._next_heartbeat = 0.0

    def run(self, until: Callable[[], bool]) -> None:
        """Serve the ledger until told to stop. Jobs go on afterwards, for the next controller to find."""
        log.info("Controller %s serves ledger %s at %s", self._name, self._ledger.id, self._ledger.location)
        threads.start("sweep", self._keep_sweeping)
        if self._metrics:
            threads.start("gauges", self._keep_sending_gauges, self._metrics)
        if self._settings.retention is not None:
            threads.start("retention", self._keep_cleaning, self._settings.retention)
        courier = threads.start("outbox", self._keep_delivering)
        while not until():
            try:
                self._tend_leases()
                self._beat()
            except Exception as error:
                threads.report("Cannot reach the ledger", error)
                time.sleep(2)
            time.sleep(_POLL_SECONDS)
        # One last look, so that a task which has only just ended leaves no jobs behind.
        threads.start("last sweep", self._sweep).join(_SHUTDOWN_SECONDS)
        self._stopping.set()
        for thread in (*self._drivers.values(), courier):
            thread.join(_SHUTDOWN_SECONDS)
        with suppress(Exception), self._ledger.write() as tx:  # If this fails, it shows as silent.
            controllers.sign_off(tx, self._name)

    def _beat(self) -> None:
        if time.monotonic() >= self._next_heartbeat:
            # The error's text may name another DAG's run, and all who log in can read this.
            error = self._sweep_error and "It cannot compare jobs with their tasks. Its log says why."
            with self._ledger.write() as tx:
                controllers.beat(tx, self._name, self._started_at, error, sends_metrics=bool(self._metrics))
            self._next_heartbeat = time.monotonic() + controllers.HEARTBEAT_SECONDS

    def _tend_leases(self) -> None:
        seconds = self._settings.lease_seconds
        self._drivers = {lease: thread for lease, thread in self._drivers.items() if thread.is_alive()}
        if self._drivers and time.monotonic() >= self._next_renewal:
            with self._ledger.write() as tx:
                for lease in self._drivers:
                    targets.renew(tx, lease, seconds)
            self._next_renewal = time.monotonic() + seconds / 4
        with self._ledger.read() as tx:
            unattended = targets.unattended(tx)
        ours = {lease.target for lease in self._drivers}
        for target in unattended:
            if target.backend and target.name not in ours and target.host in {None, self._host}:
                self._take(target.name, str(target.backend["backend"]))

    def _take(self, name: str, kind: str) -> None:
        try:
            host = self._host if config_class(kind).bound_to_host else None
        except JobGridError:
            return  # That backend is not installed here; another controller may have it.
        with self._ledger.write() as tx:
            lease = targets.acquire(
                tx, name, holder=self._name, host=host, seconds=self._settings.lease_seconds
            )
        if lease:
            log.info("Driving %s with lease %d", name, lease.token)
            self._drivers[lease] = threads.start(name, lambda: self._keep_driving(lease))

    def _keep_driving(self, lease: Lease) -> None:
        backoff, is_tidy = 0.25, False
        while not (is_tidy or self._stopping.is_set()):
            began = time.monotonic()
            try:
                is_tidy = self._drive(lease)
            except LeaseLostError as error:
                log.warning("%s", error)
                return
            except Exception as error:
                message = threads.report(f"Cannot drive {lease.target}", error)
                with suppress(Exception), self._ledger.write() as tx:  # The ledger may be what failed.
                    targets.fence(tx, lease)
                    targets.update(tx, lease.target, error=message)
                had_recovered = time.monotonic() - began > 2 * _LONGEST_BACKOFF_SECONDS
                backoff = 0.5 if had_recovered else min(2 * backoff, _LONGEST_BACKOFF_SECONDS)
                self._stopping.wait(backoff)
        with suppress(Exception), self._ledger.write() as tx:  # If this fails, the lease runs out.
            targets.give_up(tx, lease, is_tidy=is_tidy)

    def _drive(self, lease: Lease) -> bool:
        """Drive a target until it has been idle for a while, or we stop. Tell whether it is idle."""
        folder = self._settings.folder_of(self._ledger.id, lease.target)
        context = BackendContext(self._ledger.id, lease.token, folder, self._surroundings.connection)
        with closing(self._config(lease).connect(context)) as backend:
            driver = Driver(self._ledger, lease, backend, self._surroundings, self._settings)
            busy_at = time.monotonic()
            while not self._stopping.is_set() and time.monotonic() < busy_at + self._settings.linger_seconds:
                driver.tick(_POLL_SECONDS)
                if not driver.is_idle:
                    busy_at = time.monotonic()
            driver.tick(0)
            return driver.is_idle

    def _config(self, lease: Lease) -> BackendConfig:
        with self._ledger.read() as tx:
            return load_config(targets.fence(tx, lease).backend or {})

    def _keep_sweeping(self) -> None:
        while not self._stopping.wait(self._settings.sweep_seconds):
            self._sweep()

    def _keep_sending_gauges(self, metrics: Metrics) -> None:
        while not self._stopping.wait(self._settings.gauge_seconds):
            try:
                send_gauges(metrics, self._ledger, self._name)
            except Exception as error:
                threads.report("Cannot read the ledger for metrics", error)

    def _keep_cleaning(self, retention: float) -> None:
        pause = min(_FIRST_CLEAN_SECONDS, self._settings.clean_seconds)
        while not self._stopping.wait(pause):
            pause, cutoff = self._settings.clean_seconds, self._ledger.clock() - retention
            try:
                runs, jobs = Cleaner(self._ledger, self._surroundings, cutoff, self._stopping).clean()
                if runs:
                    log.info("Removed %d runs with %d jobs, as [jobgrid] retention asks", runs, jobs)
            except Exception as error:
                threads.report("Cannot remove old runs", error)

    def _keep_delivering(self) -> None:
        is_last_round = not self._settings.delivers
        while not is_last_round:
            is_last_round = self._stopping.wait(_OUTBOX_SECONDS)
            try:
                self._courier.start_due()
            except Exception as error:
                threads.report("Cannot read the outbox", error)
        self._courier.wait(_SHUTDOWN_SECONDS)

    def _sweep(self) -> None:
        try:
            sweep(self._ledger, self._surroundings, self._settings.retry_grace)
            self._sweep_error = None
        except Exception as error:
            self._sweep_error = threads.report("Cannot compare jobs with their tasks, so they go on", error)
            if self._metrics:
                self._metrics.count("sweep_errors", 1)
