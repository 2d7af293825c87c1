"""Which models are loaded. Each loads on first use, and leaves when another needs its memory.

A request uses one load of a model from start to end, and a load ends only once it has no users.
A busy one that has to leave takes no new users: they wait until it has left, or is spared.
"""

import asyncio
import gc
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from mlcspec.engine.core import EngineCore
from mlcspec.engine.setup.limits import DEFAULT_UTILIZATION
from mlcspec.engine.setup.options import EngineOptions
from mlcspec.engine.sharing import Share, Turns
from mlcspec.engine.stats import Stats
from mlcspec.errors import USERS_ERRORS, EngineStoppedError, ModelLoadError, sentence
from mlcspec.log import Progress, log_event, logger, report_progress, watched_progress
from mlcspec.runtime.device import Device
from mlcspec.runtime.native import release_unused_memory
from mlcspec.server.catalog import Catalog, Entry
from mlcspec.server.summary import Summary, read_summary
from mlcspec.server.totals import ModelStatus, combined

RETRY_S = 5.0  # a model that failed to load is tried again by the first request after this time
SUMMARY_PATIENCE_S = 3.0  # the hub may be slow to give a config
_SLACK = 0.05  # of the memory that was free at first: a smaller loss changes no model's context


def _running_future() -> Future[Any]:
    """One that no waiter can cancel for the others."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


@dataclass(eq=False)
class _Load:
    entry: Entry
    core: Future[EngineCore] = field(default_factory=_running_future)
    progress: Progress = field(default_factory=Progress)
    users: int = 0  # requests that run on it, or wait for it
    used_at: float = 0.0
    failed_at: float | None = None
    device: str | None = None  # where it has reserved `size` bytes
    size: int = 0
    drained: Future[None] | None = None  # while it takes no new users

    @property
    def loaded(self) -> EngineCore | None:
        return self.core.result() if self.core.done() and self.failed_at is None else None

    def drain(self, wanted: bool) -> None:
        if wanted:
            self.drained = self.drained or _running_future()
        elif drained := self.drained:
            self.drained = None
            drained.set_result(None)


def _to_leave(placed: list[_Load], room: float) -> list[_Load]:
    """So that the rest fit in `room`: idle ones before busy ones, and the least recently used."""

    def rank(load: _Load) -> tuple[bool, bool, bool, float]:
        return not load.loaded, load.users > 0, not load.drained, load.used_at

    chosen = []
    for load in sorted(placed, key=rank, reverse=True):  # a small one may stay where a large cannot
        if load.size <= room:
            room -= load.size
        else:
            chosen.append(load)
    return chosen[::-1]


class Registry:
    """Safe to share between threads. Call `start` once, and `close` at the end."""

    def __init__(
        self,
        catalog: Catalog,
        most_bytes: int | None = None,
        open_core: Callable[[EngineOptions, Share], EngineCore] = EngineCore,
    ) -> None:
        self.catalog, self._most_bytes, self._open_core = catalog, most_bytes, open_core
        stated = sum(entry.options.overrides.gpu_memory_utilization or 0 for entry in catalog)
        self._utilization = max(DEFAULT_UTILIZATION, min(stated, 1))
        self._changed = threading.Condition()
        self._making_room = threading.Lock()  # for one load at a time, so that none is starved
        self._loads: list[_Load] = []  # those that are under way or hold memory, oldest first
        self._current: dict[str, _Load] = {}  # by name: the one that a new request gets
        self._free_at_first: dict[str, int] = {}  # by device
        self._turns: dict[str, Turns] = defaultdict(Turns)
        self._past: dict[str, Stats] = defaultdict(Stats)  # by name: of the loads that have ended
        self._load_counts: Counter[str] = Counter()
        self._summaries: dict[str, Future[Summary]] = {}
        self._begin(catalog.find(None))

    def start(self) -> EngineCore:
        """Loads the first model on this thread, where Ctrl-C stops it; or the first that works."""
        self._run(self._loads[0])
        for entry in self.catalog:
            with self.using(entry.name) as core:
                if len(self.catalog) == 1 or not core.exception():
                    return core.result()
        raise ModelLoadError("None of the models can be loaded.")

    async def open(self, name: str, lease: ExitStack) -> EngineCore:
        """The model, which stays until `lease` is closed."""
        while (load := self._current.get(name)) and (drained := load.drained):
            await asyncio.wrap_future(drained)
        return await asyncio.wrap_future(lease.enter_context(self.using(name)))

    @contextmanager
    def using(self, name: str) -> Iterator[Future[EngineCore]]:
        """The model, once it is loaded. It stays until the block ends."""
        with self._changed:
            load = self._current.get(name)
            if not load or (load.failed_at and time.monotonic() > load.failed_at + RETRY_S):
                load = self._begin(self.catalog.find(name))
                threading.Thread(target=self._run, args=[load], daemon=True).start()
            load.users += 1
        try:
            yield load.core
        finally:
            with self._changed:
                load.users, load.used_at = load.users - 1, time.monotonic()
                self._changed.notify_all()

    def cores(self) -> list[EngineCore]:
        with self._changed:
            return [core for load in self._loads if (core := load.loaded)]

    def loading(self) -> Progress | None:
        """Of the oldest load that is under way."""
        with self._changed:
            return next((load.progress for load in self._loads if not load.core.done()), None)

    def progress(self) -> Progress | None:
        """None once a model has been ready."""
        return None if self._load_counts else self.loading() or Progress()

    def check_alive(self) -> None:
        with self._changed:
            for load in self._current.values():  # one that is leaving is closed on purpose
                if load.loaded and not load.loaded.alive:
                    raise EngineStoppedError("The engine has stopped. Restart the server.")

    def statuses(self) -> dict[str, ModelStatus]:
        with self._changed:
            cores, found = self.cores(), {}
            for name in (entry.name for entry in self.catalog):
                live = [core.stats for core in cores if core.name == name]
                stats = combined(live, [self._past[name]])
                found[name] = ModelStatus(stats, len(live), self._load_counts[name])
            return found

    def summaries(self) -> dict[str, Summary]:
        """Loads nothing, but may wait for the configs of models that have not been loaded yet."""
        with self._changed:
            for entry in self.catalog:
                if entry.name not in self._summaries:
                    self._summaries[entry.name] = future = _running_future()
                    threading.Thread(target=_summarize, args=[entry, future], daemon=True).start()
            futures = dict(self._summaries)
        wait(futures.values(), SUMMARY_PATIENCE_S)
        return {name: each.result() if each.done() else Summary() for name, each in futures.items()}

    def reset(self) -> None:
        for name in [core.name for core in self.cores()]:
            with self.using(name) as core:
                core.result().reset()

    def close(self) -> None:
        for core in self.cores():
            core.worker.close()

    def _begin(self, entry: Entry) -> _Load:
        self._current[entry.name] = load = _Load(entry)
        self._loads.append(load)
        return load

    def _run(self, load: _Load) -> None:
        entry, watching = load.entry, watched_progress.set(load.progress)
        try:
            core = self._open_core(entry.options, _LoadsShare(self, load))
        except (KeyboardInterrupt, SystemExit):
            self._fail(load, ModelLoadError("The server is stopping. Send the request again."))
            raise
        except BaseException as error:  # Rust's panics too
            # With the text alone, since the error's traceback holds what had been loaded.
            failure = ModelLoadError(f"{entry.name} cannot be loaded. {sentence(error)}")
            if not isinstance(error, USERS_ERRORS):
                logger.error(failure, exc_info=error)
            elif len(self.catalog) > 1:  # or else `start` raises it
                logger.error(failure)
            self._fail(load, failure)
        else:
            core.name, summary = entry.name, _running_future()
            summary.set_result(Summary.of(core))
            elapsed_s = load.progress.summary()["elapsed_s"]
            log_event("Loaded", {**facts(core), "duration_s": elapsed_s})
            with self._changed:
                self._summaries[entry.name] = summary
                self._load_counts[entry.name] += 1
                load.core.set_result(core)
                self._changed.notify_all()
        finally:
            watched_progress.reset(watching)

    def _fail(self, load: _Load, failure: ModelLoadError) -> None:
        with self._changed:
            self._loads.remove(load)
            load.failed_at = time.monotonic()
            load.core.set_exception(failure)
            self._changed.notify_all()

    def free_bytes(self, device: Device) -> int:
        """What the device would have free with no model on it."""
        with self._changed:
            held = sum(load.size for load in self._loads if load.device == device.label)
            now = device.free_bytes() + held
            first = self._free_at_first.setdefault(device.label, now)
        free = first if now >= (1 - _SLACK) * first else now
        return min(free, self._most_bytes or free)

    def reserve(self, load: _Load, device: Device, size: int) -> None:
        with self._changed:
            load.device, load.size = None, 0  # it may have failed on another device
            self._changed.notify_all()
        report_progress("waiting for memory")
        with self._making_room:
            room = self._utilization * self.free_bytes(device) - size
            while leaving := self._next_to_leave(device.label, room):
                self._unload(leaving, load.entry.name)
            with self._changed:
                load.device, load.size = device.label, size
        report_progress("loading")

    def enlarge(self, load: _Load, device: Device, size: int) -> None:
        """Only idle models leave for it, since a busy one may itself be waiting for room."""
        room = self._utilization * self.free_bytes(device) - size
        with self._changed:
            load.size = size
            self._changed.notify_all()
        if self._making_room.acquire(blocking=False):  # or else that load counts the new size
            try:
                while leaving := self._idle_to_leave(load, room):
                    self._unload(leaving, load.entry.name)
            finally:
                self._making_room.release()

    def turns(self, device: Device) -> Turns:
        with self._changed:
            return self._turns[device.label]

    def _next_to_leave(self, device: str, room: float) -> _Load | None:
        """Waits until one of those that have to leave is idle. Any of the others may be first."""
        with self._changed:
            while True:
                placed = [load for load in self._loads if load.device == device]
                chosen = _to_leave(placed, room)
                idle = next((load for load in chosen if load.loaded and not load.users), None)
                if idle:
                    del self._current[idle.entry.name]
                for load in placed:
                    load.drain(load in chosen and load is not idle and bool(load.loaded))
                if idle or not chosen:
                    return idle
                self._changed.wait()

    def _idle_to_leave(self, load: _Load, room: float) -> _Load | None:
        with self._changed:
            others = [each for each in self._loads if each.device == load.device and each != load]
            for other in _to_leave(others, room):
                if other.loaded and not other.users:
                    del self._current[other.entry.name]
                    return other
            return None

    def _unload(self, load: _Load, for_name: str) -> None:
        name, core = load.entry.name, load.core.result()
        core.worker.close()
        with self._changed:
            self._loads.remove(load)
            self._past[name] = combined([], [self._past[name], core.stats])
        del core, load.core
        gc.collect()
        release_unused_memory()
        log_event("Unloaded", {"model": name, "to_make_room_for": for_name})


class _LoadsShare(Share):
    def __init__(self, registry: Registry, load: _Load) -> None:
        super().__init__(engines=len(registry.catalog))
        self._registry, self._load, self._reserved = registry, load, 0

    def free_bytes(self, device: Device) -> int:
        return self._registry.free_bytes(device)

    def reserve(self, device: Device, size: int) -> None:
        self._registry.reserve(self._load, device, size)
        self._reserved = size

    def reserve_extra(self, device: Device, size: int) -> None:
        self._registry.enlarge(self._load, device, self._reserved + size)

    def turns(self, device: Device) -> Turns:
        return self._registry.turns(device)


def _summarize(entry: Entry, future: Future[Summary]) -> None:
    summary = Summary()
    try:
        summary = read_summary(entry.options)
    finally:
        future.set_result(summary)


def facts(core: EngineCore) -> dict[str, Any]:
    """What the log says of a model that has been loaded."""
    return {
        "model": core.name,
        "source": core.options.model,
        "quantization": core.config.quantization,
        "device": core.device.label,
        "device_name": core.device.name,
        "draft": core.draft_name or "none",
        "speculative_mode": core.speculative_mode,
        "context": core.context_size,
    }
