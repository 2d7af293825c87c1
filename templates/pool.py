"""Hands templates to worker processes, so that slow jobs hold up no quick one.

Each worker allows a job a different CPU time. A job takes the most patient worker that is free,
and if it overruns, starts again on a more patient one. So a job that is alone runs once, and
however many are slow, each keeps a quick worker only for a moment.
"""

import atexit
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe

from mlcspec.errors import MlcspecError, RequestError
from mlcspec.templates import worker

CPU_SECONDS = 7.0  # for all that one request renders
_LIMITS_S = (CPU_SECONDS, 1.5, 0.25, 0.25)  # one for each worker
_POLL_S = 0.05


@dataclass
class RenderBudget:
    """One request's share of the workers."""

    cancelled: threading.Event = field(default_factory=threading.Event)
    held: threading.Semaphore | None = None  # by the thread, which lets go of it while it waits
    caller: str = ""  # a server's client, for whom alone what is read may be remembered
    spent_s: float = 0.0

    @staticmethod
    def current() -> "RenderBudget":
        """The one that is applied, or else a new one."""
        return _budget.get(RenderBudget())

    @contextmanager
    def applied(self) -> Iterator[None]:
        """A render within it raises CancelledError soon after `cancelled` is set."""
        token = _budget.set(self)
        try:
            yield
        finally:
            _budget.reset(token)

    @contextmanager
    def giving_way(self) -> Iterator[None]:
        """Lets go of what is `held`, for work that waits or has a limit of its own."""
        if self.held:
            self.held.release()
        try:
            yield
        finally:
            if self.held:
                self.held.acquire()

    def check(self) -> None:
        if self.cancelled.is_set():
            raise CancelledError


_budget: ContextVar[RenderBudget] = ContextVar("render budget")


def run(code: bytes, inputs: bytes) -> str:
    budget, overran_s = RenderBudget.current(), 0.0
    with budget.giving_way():
        while (left_s := CPU_SECONDS - budget.spent_s) > overran_s:
            with _pool.borrowed(overran_s, budget) as process:
                limit_s = min(process.limit_s, left_s)
                if (text := process.run(code, inputs, limit_s, budget)) is not None:
                    return text
                overran_s = limit_s
    raise _too_costly(f"{CPU_SECONDS:g} seconds")


def _too_costly(limit: str) -> RequestError:
    message = f"The chat template needs over {limit} for this request. {worker.ADVICE}"
    return RequestError(message, "messages")


@dataclass(eq=False)
class _WorkerProcess:
    """Started when it is first needed, and again after it has been killed."""

    limit_s: float
    _running: tuple[subprocess.Popen[bytes], Connection] | None = None

    def run(self, code: bytes, inputs: bytes, limit_s: float, budget: RenderBudget) -> str | None:
        """None if the job overran."""
        process, pipe = self._started()
        try:
            pipe.send((code, inputs, limit_s))
            while not pipe.poll(_POLL_S):
                budget.check()
            result, spent_s = pipe.recv()
        except (EOFError, OSError):
            if process.wait() == worker.OUT_OF_MEMORY:
                raise _too_costly(f"{worker.MEMORY_BYTES >> 20} MiB") from None
            if process.returncode != -signal.SIGPROF:
                raise MlcspecError(
                    f"The process that renders chat templates ({sys.executable}) ended with "
                    f"status {process.returncode}. Check that the machine has free memory."
                ) from None
            result, spent_s = None, limit_s
        except BaseException:  # cancelled, or Ctrl-C
            self.stop()
            raise
        budget.spent_s += spent_s
        if isinstance(result, RequestError):
            raise result
        return result if isinstance(result, str) else None

    def stop(self) -> None:
        if self._running:
            (process, pipe), self._running = self._running, None
            process.kill()
            process.wait()
            pipe.close()

    def _started(self) -> tuple[subprocess.Popen[bytes], Connection]:
        if not self._running or self._running[0].poll() is not None:
            self.stop()
            ours, theirs = Pipe()
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", worker.__name__],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                    process_group=0,  # out of reach of the terminal's Ctrl-C
                )
            self._running = process, ours
        return self._running


class _Pool:
    def __init__(self) -> None:
        self.renew()

    def renew(self) -> None:
        self._idle = [_WorkerProcess(limit_s) for limit_s in _LIMITS_S]
        self._returned = threading.Condition()

    @contextmanager
    def borrowed(self, overran_s: float, budget: RenderBudget) -> Iterator[_WorkerProcess]:
        with self._returned:
            budget.check()
            while not (able := [each for each in self._idle if each.limit_s > overran_s]):
                self._returned.wait(_POLL_S)
                budget.check()
            self._idle.remove(process := max(able, key=lambda each: each.limit_s))
        try:
            yield process
        finally:
            with self._returned:
                self._idle.append(process)
                self._returned.notify_all()

    def stop(self) -> None:
        for process in self._idle:
            process.stop()


_pool = _Pool()
atexit.register(_pool.stop)
os.register_at_fork(after_in_child=_pool.renew)  # on shared pipes, answers would cross
