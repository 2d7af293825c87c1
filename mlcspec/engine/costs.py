"""How long a forward pass takes by its number of rows, on this machine, just now."""

import bisect
import math
from collections.abc import Mapping

KNOTS = (1, 2, 4, 6, 8, 12, 16, 32, 256)
_SHAPE_RATE = 0.03
_OUTLIER = 0.4  # a stall says little about the next pass, so errors are clipped (in log space)


class CostCurve:
    """cost = scale * shape(rows). The scale follows the machine's speed; the shape moves slowly."""

    def __init__(self, measured: Mapping[int, float], scale_rate: float) -> None:
        """Knots after the last measured one continue its slope."""
        self.scale, self._scale_rate = measured[1], scale_rate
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
        error = min(max(math.log(max(cost, 1e-12) / self.cost(rows)), -_OUTLIER), _OUTLIER)
        self.scale *= math.exp(self._scale_rate * error)
        index, weight = _between(min(rows, KNOTS[-1]))
        self._shape[index] *= math.exp(_SHAPE_RATE * error * (1 - weight))
        self._shape[index + 1] *= math.exp(_SHAPE_RATE * error * weight)
        self._make_rising()

    def _make_rising(self) -> None:
        """More rows never cost less. Noise only adds time, so the higher reading gives way."""
        for index in reversed(range(len(KNOTS) - 1)):
            ceiling = self._shape[index + 1] / 1.005
            self._shape[index] = min(self._shape[index], ceiling)
        self.scale *= self._shape[0]
        self._shape = [cost / self._shape[0] for cost in self._shape]


def _between(rows: int) -> tuple[int, float]:
    index = min(bisect.bisect_right(KNOTS, rows), len(KNOTS) - 1) - 1
    return index, (rows - KNOTS[index]) / (KNOTS[index + 1] - KNOTS[index])
