"""Compile grammars in a process of their own, before the server's process risks it.

llguidance cannot be interrupted, and a schema of a few kilobytes can make it take minutes and
gigabytes, or overflow its stack. This file is also the script that the trial runs, so it imports
nothing of mlcspec.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

CPU_SECONDS = 3
MEMORY_BYTES = 400 * 2**20
STACK_BYTES = 8 * 2**20
_PATIENCE_S = 60  # by the clock, for a machine that is busy with other work
_POLL_S = 0.05
_TOO_COSTLY = (
    f"it is too large or too deeply nested to prepare in {CPU_SECONDS} seconds and "
    f"{MEMORY_BYTES >> 20} MB. Make it smaller"
)

_places = threading.Semaphore(4)  # bounds the memory of all trials together
_stack_size = threading.Lock()  # the setting is the whole process's
_T = TypeVar("_T")


def faults(
    grammars: Sequence[str], vocab_size: int, cancelled: threading.Event | None
) -> list[str]:
    """For each grammar, why it cannot be used, or "". They share one allowance, in order."""
    cancelled = cancelled or threading.Event()
    deadline = time.monotonic() + _PATIENCE_S

    def may_wait() -> bool:
        if cancelled.is_set():
            raise CancelledError
        return time.monotonic() < deadline

    while not _places.acquire(timeout=_POLL_S):
        if not may_wait():
            return ["too many other schemas are being prepared. Try again"] * len(grammars)
    try:
        output = _run(json.dumps([vocab_size, *grammars]).encode(), may_wait)
    finally:
        _places.release()
    found = [json.loads(line) for line in output.split(b"\n")[:-1]]
    return found + [_TOO_COSTLY] * (len(grammars) - len(found))


def with_stack(size: int, work: Callable[[], _T]) -> _T:
    with ThreadPoolExecutor(1, "mlcspec-grammar") as pool:
        with _stack_size:
            usual = threading.stack_size(size)
            try:
                result: Future[_T] = pool.submit(work)
            finally:
                threading.stack_size(usual)
        return result.result()


def _run(request: bytes, may_wait: Callable[[], bool]) -> bytes:
    with tempfile.TemporaryFile() as given:
        given.write(request)
        given.seek(0)
        with subprocess.Popen(
            [sys.executable, "-S", "-P", __file__],
            stdin=given,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        ) as trial:
            try:
                while may_wait():
                    with suppress(subprocess.TimeoutExpired):
                        return trial.communicate(timeout=_POLL_S)[0]
                return b""
            finally:
                trial.kill()


def _try_all() -> None:
    from llguidance import LLMatcher, LLTokenizer

    vocab_size, *grammars = json.load(sys.stdin.buffer)
    tokenizer = LLTokenizer("byte", max(vocab_size, 512), slices=[])
    for grammar in grammars:
        matcher = LLMatcher(tokenizer, grammar, log_level=0)
        matcher.compute_bitmask()
        print(json.dumps(matcher.get_error()[:500]), flush=True)


if __name__ == "__main__":
    for kind, limit in [
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_CPU, CPU_SECONDS),
        (resource.RLIMIT_DATA, MEMORY_BYTES),
    ]:
        with suppress(ValueError):  # it is lower already
            resource.setrlimit(kind, (limit, limit))
    with_stack(STACK_BYTES, _try_all)
