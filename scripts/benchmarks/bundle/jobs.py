"""Each engine runs in a process of its own, so that a crash or a hang loses no other's results."""

import multiprocessing
import os
import signal
import time

PROCESSES = multiprocessing.get_context("spawn")


class Job:
    """Calls `run(results, *arguments)`.

    If it `waits`, it gets a last argument: what to call once it has started, to wait for its turn.
    """

    def __init__(self, results, name, run, *arguments, waits=False):
        self.results, self.name = results, name
        self._started, self._turn = PROCESSES.Event(), PROCESSES.Event()
        events = (self._started, self._turn) if waits else None
        self._process = PROCESSES.Process(
            target=_work, args=(results, name, run, arguments, events)
        )
        self._process.start()

    def await_start(self, deadline):
        while self._process.is_alive() and not self._started.wait(0.05):
            if time.perf_counter() > deadline:
                self._stop()

    def finish(self, limit):
        if self._process.is_alive():
            self._turn.set()
            self._process.join(limit)
        if self._process.is_alive():
            self._stop()
        if status := self._process.exitcode:
            cause = "over the --limit, or killed" if status == -signal.SIGKILL else "crashed"
            self.results.add("failures", self.name, f"{cause} (status {status})")

    def _stop(self):
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.join()


def _work(results, name, run, arguments, events):
    def wait_for_turn():
        events[0].set()
        events[1].wait()

    os.setpgrp()  # so that its children end with it
    with results.attempting(name):
        run(results, *arguments, *[wait_for_turn] * bool(events))
