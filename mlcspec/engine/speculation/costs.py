"""How long a forward pass takes by its rows and their context, on this machine, just now."""

import bisect
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

KNOTS = (1, 2, 4, 6, 8, 12, 16, 32, 256)
_SHAPE_RATE, _STALE_RATE = 0.08, 0.6
_STALE_AFTER = 200  # passes of one size, which say nothing of the shape
_OUTLIER = 0.4  # a stall says little about the next pass, so errors are clipped (in log space)


class ContextCost:
    """What attention adds to a pass: a context is read once, and each row multiplies it."""

    def __init__(
        self,
        windows: Iterable[int],
        context: int,
        short: Mapping[int, float],
        long: Mapping[int, float],
    ) -> None:
        """`short` and `long` are seconds by rows, with no context and with `context` tokens.

        `windows` has each attention layer's, or 0.
        """
        self._windows, most = Counter(windows), max(long.keys() & short.keys())
        unit = short[1] * max(self._reach(context), 1)
        one, many = (max(long[rows] - short[rows], 0) / unit for rows in (1, most))
        self._row = max(many - one, 0) / max(most - 1, 1)
        self._read = max(one - self._row, 0)

    def of(self, contexts: Sequence[int]) -> tuple[float, float]:
        """In one-row passes: for these requests together, and for each of their rows."""
        reach = sum(map(self._reach, contexts))
        return self._read * reach, self._row * reach / max(len(contexts), 1)

    def _reach(self, context: int) -> int:
        """Positions that a row sees, over all layers."""
        return sum(
            count * min(context, window or context) for window, count in self._windows.items()
        )


class CostCurve:
    """cost = scale * shape(rows), where the shape includes the present `attention`.

    The scale follows the machine's speed. The shape moves too, since a neighbour may take memory
    bandwidth or arithmetic. It learns from the ratio of each pass to the last, which drift spares.
    """

    def __init__(self, measured: Mapping[int, float], scale_rate: float) -> None:
        """Knots after the last measured one continue its slope."""
        self.scale, self._scale_rate = measured[1], scale_rate
        self.attention = 0.0, 0.0  # see ContextCost.of
        self._last: tuple[int, float, float] | None = None  # rows, cost, and attention's part
        self._repeats = 0  # of that size
        self._shape: list[float] = []
        for index, rows in enumerate(KNOTS):
            if rows in measured:
                cost = measured[rows] / self.scale
            else:
                before = max(0, index - 3)
                rise, run = self._shape[-1] - self._shape[before], KNOTS[index - 1] - KNOTS[before]
                cost = self._shape[-1] + (rows - KNOTS[index - 1]) * max(rise, 0) / run
            self._shape.append(cost)
        self._make_rising()

    def shape(self, rows: int) -> float:
        return self._without_context(rows) + self._attending(rows)

    def cost(self, rows: int) -> float:
        return self.scale * self.shape(rows)

    def observe(self, rows: int, cost: float) -> None:
        cost = max(cost, 1e-12)
        self._repeats += 1
        if self._last and self._last[0] != rows:
            last_rows, last_cost, attending = self._last
            last_shape = self._without_context(last_rows) + attending
            error = _error(cost / last_cost, self.shape(rows) / last_shape)
            rate = _SHAPE_RATE
            if rows > last_rows and error < 0:  # rows that seem dear are seldom tried again
                rate = max(rate, _STALE_RATE * min(self._repeats / _STALE_AFTER, 1))
            self._repeats = 0
            for index, knot in enumerate(KNOTS):  # only the slope between the two was measured
                share = min(max((knot - last_rows) / (rows - last_rows), 0), 1)
                self._shape[index] *= math.exp(rate * error * share)
            self._make_rising()
        self._last = rows, cost, self._attending(rows)
        self.scale *= math.exp(self._scale_rate * _error(cost, self.cost(rows)))

    def _without_context(self, rows: int) -> float:
        index, weight = _between(rows)
        return self._shape[index] * (1 - weight) + self._shape[index + 1] * weight

    def _attending(self, rows: int) -> float:
        return self.attention[0] + self.attention[1] * rows

    def _make_rising(self) -> None:
        """More rows never cost less. Noise only adds time, so the higher reading gives way."""
        for index in reversed(range(len(KNOTS) - 1)):
            ceiling = self._shape[index + 1] / 1.005
            self._shape[index] = min(self._shape[index], ceiling)
        self.scale *= self._shape[0]
        self._shape = [cost / self._shape[0] for cost in self._shape]


def _error(measured: float, expected: float) -> float:
    return min(max(math.log(measured / expected), -_OUTLIER), _OUTLIER)


def _between(rows: int) -> tuple[int, float]:
    index = min(bisect.bisect_right(KNOTS, rows), len(KNOTS) - 1) - 1
    return index, (rows - KNOTS[index]) / (KNOTS[index + 1] - KNOTS[index])
