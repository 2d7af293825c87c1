"""A model's statistics over all of its engines: several replicas, and one load after another."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field

from mlcspec.engine.stats import Stats

_LEVELS = ("waiting", "running", "draft_size", "kv_capacity", "kv_in_use", "kv_cached")


@dataclass(frozen=True)
class ModelStatus:
    stats: Stats = field(default_factory=Stats)
    loaded: int = 0  # engines that hold it now
    loads: int = 0


def combined(live: Sequence[Stats], ended: Sequence[Stats] = ()) -> Stats:
    """Totals count every engine, and so never fall. Levels count those that still run."""
    total = Stats()
    for name, zero in vars(Stats()).items():
        counted = live if name in _LEVELS else [*ended, *live]
        if name == "last_finished":
            total.last_finished = next(filter(None, (s.last_finished for s in counted[::-1])), None)
        else:  # of copies: an engine's thread may add a key to a Counter meanwhile
            setattr(total, name, sum((copy(getattr(each, name)) for each in counted), zero))
    return total
