"""The supervisor's side of the courier. No call here blocks: threads do the starting, writing and reading."""

import contextlib
import json
import os
import queue
import subprocess
import threading
from collections.abc import Callable

import msgspec

from stallwart.alerts.children import python_running
from stallwart.alerts.orders import Alert, Receivers
from stallwart.watch.followers import Run
from stallwart.watch.stage import HELPER_VARIABLE


class Dispatch:
    def __init__(self, run: Run, say: Callable[[str], None]) -> None:
        self._receivers = Receivers(urls=run.settings.notify, command=run.settings.on_incident)
        self._environment = {**run.environment, HELPER_VARIABLE: str(os.getpid())}
        self._say = say
        self._said: set[str] = set()
        self._alerts: queue.SimpleQueue[Alert | None] = queue.SimpleQueue()
        self._delivery: threading.Thread | None = None
        self._threads: list[threading.Thread] = []
        if self._receivers.urls:  # given no alert, a courier only checks the URLs
            nothing: queue.SimpleQueue[Alert | None] = queue.SimpleQueue()
            nothing.put(None)
            self._start(nothing)

    def send(self, alert: Alert) -> None:
        if self._receivers.urls or (self._receivers.command and alert.incident):
            if not self.is_delivering:
                self._alerts = queue.SimpleQueue()
                self._delivery = self._start(self._alerts)
            self._alerts.put(alert)

    def finish(self) -> None:
        self._alerts.put(None)

    @property
    def is_delivering(self) -> bool:
        return self._delivery is not None and self._delivery.is_alive()

    @property
    def is_done(self) -> bool:
        return not any(thread.is_alive() for thread in self._threads)

    def _start(self, alerts: "queue.SimpleQueue[Alert | None]") -> threading.Thread:
        thread = threading.Thread(target=self._employ_a_courier, args=(alerts,), name="alerts", daemon=True)
        self._threads.append(thread)
        thread.start()
        return thread

    def _employ_a_courier(self, alerts: "queue.SimpleQueue[Alert | None]") -> None:
        # An exception that left this thread would end the watching.
        try:
            courier = subprocess.Popen(
                python_running("stallwart.alerts.courier"),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=self._environment,
                start_new_session=True,
            )
            threading.Thread(target=self._feed, args=(courier, alerts), name="alerts", daemon=True).start()
        except (OSError, RuntimeError) as error:
            self._say(f"no alert can be sent: {error}")
            return
        assert courier.stdout
        with courier.stdout:
            for line in courier.stdout:
                if (complaint := line.decode(errors="replace").strip()) not in self._said:
                    self._said.add(complaint)
                    self._say(complaint)
        if status := courier.wait():
            self._say(f"an alert may be lost: the process that sends them ended with status {status}")

    def _feed(self, courier: "subprocess.Popen[bytes]", alerts: "queue.SimpleQueue[Alert | None]") -> None:
        assert courier.stdin
        with contextlib.suppress(OSError), courier.stdin:
            order: Receivers | Alert | None = self._receivers
            while order:
                # Unlike msgspec, json takes the lone surrogates of a path that is not UTF-8.
                courier.stdin.write(json.dumps(msgspec.to_builtins(order)).encode() + b"\n")
                courier.stdin.flush()
                order = alerts.get()
