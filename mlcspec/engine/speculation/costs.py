"""How long a forward pass takes by its number of rows, on this machine, just now."""

import bisect
import math
from collections.abc import Mapping

KNOTS = (1, 2, 4, 6, 8, 12, 16, 32, 256)
_SHAPE_RATE = 0.08
_OUTLIER = 0.4  # a stall says little about the next pass, so errors are clipped (in log space)


class CostCurve:
    """cost = scale * shape(rows).

    The scale follows the machine's speed. The shape moves too, since a neighbour may take memory
    bandwidth or arithmetic. It learns from the ratio of each pass to the last, which drift spares.
    """

    def __init__(self, measured: Mapping[int, float], scale_rate: float) -> None:
        """Knots after the last measured one continue its slope."""
        self.scale, self._scale_rate = measured[1], scale_rate
        self._last: tuple[int, float] | None = None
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
        index, weight = _between(rows)
        return self._shape[index] * (1 - weight) + self._shape[index + 1] * weight

    def cost(self, rows: int) -> float:
        return self.scale * self.shape(rows)

    def observe(self, rows: int, cost: float) -> None:
        cost = max(cost, 1e-12)
        if self._last and self._last[0] != rows:
            last_rows, last_cost = self._last
            error = _error(cost / last_cost, self.shape(rows) / self.shape(last_rows))
            for index, knot in enumerate(KNOTS):  # only the slope between the two was measured
                share = min(max((knot - last_rows) / (rows - last_rows), 0), 1)
                self._shape[index] *= math.exp(_SHAPE_RATE * error * share)
            self._make_rising()
        self._last = rows, cost
        self.scale *= math.exp(self._scale_rate * _error(cost, self.cost(rows)))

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
