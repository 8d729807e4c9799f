"""Emptying the outbox. Each destination has a thread, so a slow one holds up no other, and no job."""

from __future__ import annotations

import threading
import time

from airflow_jobgrid.controller import threads, webhooks
from airflow_jobgrid.controller.surroundings import Surroundings
from airflow_jobgrid.core.announcements import Channel, Delivery
from airflow_jobgrid.ledger import outbox
from airflow_jobgrid.ledger.database import Ledger
from airflow_jobgrid.markers.writing import publish

# For each channel apart, since one store that is down can be thousands of destinations.
_MOST_THREADS = 16


class Courier:
    def __init__(self, ledger: Ledger, surroundings: Surroundings) -> None:
        self._ledger = ledger
        self._surroundings = surroundings
        self._busy: dict[tuple[Channel, str], threading.Thread] = {}

    def start_due(self) -> None:
        self._busy = {place: thread for place, thread in self._busy.items() if thread.is_alive()}
        with self._ledger.read() as tx:
            due = outbox.due_destinations(tx)
        for place in due:
            if place not in self._busy and sum(c is place[0] for c, _ in self._busy) < _MOST_THREADS:
                self._busy[place] = threads.start("courier", self._serve, *place)

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for thread in self._busy.values():
            thread.join(max(0, deadline - time.monotonic()))

    def _serve(self, channel: Channel, destination: str) -> None:
        try:
            while self._deliver_next(channel, destination):
                pass
        except Exception as error:
            threads.report("Cannot reach the ledger", error)

    def _deliver_next(self, channel: Channel, destination: str) -> bool:
        with self._ledger.write() as tx:
            delivery = outbox.claim_next(tx, channel, destination)
        if delivery is None:
            return False
        try:
            self._send(delivery)
        except Exception as error:
            message = threads.report(f"Cannot deliver {delivery.key} to {channel} {destination}", error)
            with self._ledger.write() as tx:
                outbox.record_failure(tx, delivery, message)
            return False
        with self._ledger.write() as tx:
            outbox.record_success(tx, delivery)
        return True

    def _send(self, delivery: Delivery) -> None:
        if delivery.channel is Channel.WEBHOOK:
            webhooks.send(delivery, self._surroundings.connection(delivery.destination), time.time())
        else:
            publish(self._surroundings.marker_store(delivery.destination), **delivery.content)
