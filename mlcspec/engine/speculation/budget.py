"""The measured budget: draft and verify only what is expected to save time.

Time is counted in one-row passes of the target. `_price` is the tokens that a unit of time has
been yielding, so any work is worth doing if it promises more tokens than its time at that price.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate

from mlcspec.engine.speculation.acceptance import Acceptance
from mlcspec.engine.speculation.costs import KNOTS, CostCurve
from mlcspec.engine.speculation.policy import Policy
from mlcspec.engine.speculation.tree import Node, likeliest

Clock = Callable[[], float]

PROBE_SHARE = 0.015  # of speculative decoding time, for trying a draft that seems not to pay
REST_SHARE = 0.005  # for plain rounds, without which the cost of one row would go stale
EXPECTED_ANSWER = 128  # tokens over which catching up must pay for itself, if the limit allows
_GOOD_YIELD = 0.8
_LEAST_STREAK = 8
_MAX_FRONTIER = 16
_MOST_SAVED = 2.0  # credit that outlives a probe, or a busy hour's would go in one burst
_RATE = 0.05
_TRIALS = 3
_YIELD_MEMORY = 40


class Budget(Policy):
    def __init__(
        self,
        verify: CostCurve,
        clock: Clock,
        *,
        depths: int = 1,
        width: int | None = None,
        nodes: int | None = None,
    ) -> None:
        self.width, self.height, self._guesses = width or 4, 32, (nodes or 64) - 1
        self._verify, self._clock = verify, clock
        self._draft = self._like_target(1.0)
        self._trial_costs: list[float] = []  # for one row, from the draft's first steps
        self._acceptance = Acceptance(depths)
        self._yield, self._yield_weight = 0.6, 3.0  # how often the draft's best guess is right
        self._tokens = self._plain_tokens = 1.0  # lately: expected, and without drafts in that time
        self._probe_credit = 0.0
        self._streak = 0  # rounds since one without guesses

    def begin_round(self, decoding: int, rows: int) -> None:
        self._decoding, self._rows, self._drafting_time = decoding, rows, 0.0
        self._expected = float(decoding)
        self._plain_price = decoding / self._verify.shape(max(decoding, 1))
        speed_up = max(1.0, self._tokens / self._plain_tokens)
        self._price = self._plain_price * speed_up
        streak = max(_LEAST_STREAK, (1 - 1 / speed_up) / REST_SHARE)
        self._resting = self._streak >= streak and rows == decoding
        self._row_cost = (self._verify.shape(rows + 4) - self._verify.shape(rows)) / 4

    def judge(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            node.chance = self._acceptance.chance(node)

    def start(self, backlogs: Mapping[Node, int]) -> list[Node]:
        if self._resting or not backlogs:
            return []
        self._probe_credit += PROBE_SHARE * self._verify.shape(self._decoding)
        nearest = min(backlogs, key=backlogs.__getitem__)
        if len(self._trial_costs) < _TRIALS:
            return [nearest]
        cost, count = self._draft.cost, len(backlogs)

        def saving(root: Node, right: float) -> float:
            """Over its answer, by drafting one deep, with both of a round's tokens read."""
            overhead = self._row_cost + cost(2 * count) / count
            horizon = min(root.request.remaining, max(EXPECTED_ANSWER, root.request.generated))
            return horizon * (right / self._plain_price - overhead) / (1 + right)

        paying = [r for r in backlogs if saving(r, self._yield) > cost(backlogs[r]) - cost(1)]
        if paying:
            return self._worth_expanding(paying, self._plain_price)
        # A long catch-up that even a good draft would not repay has nothing to teach.
        most = min(self._probe_credit, max(_MOST_SAVED, saving(nearest, _GOOD_YIELD)))
        if cost(backlogs[nearest]) > most:
            return []
        self._probe_credit = min(self._probe_credit - cost(backlogs[nearest]), _MOST_SAVED)
        return [nearest]

    def frontier(self, newest: list[Node], free: bool) -> list[Node]:
        return self._worth_expanding(newest, self._price)[: _MAX_FRONTIER * self._decoding]

    def select(self, roots: list[Node]) -> list[Node]:
        if self._resting:
            return []
        nodes = likeliest(
            [n for root in roots for n in likeliest(root.descendants())[: self._guesses]]
        )
        gains = [node.reach for node in nodes]
        count = _best_count(gains, lambda n: self._price * self._verify.shape(self._rows + n))
        self._expected += sum(gains[:count])
        return nodes[:count]

    @contextmanager
    def drafting(self, rows: int) -> Iterator[None]:
        start = self._clock()
        yield
        cost = max((self._clock() - start) / self._verify.scale, 1e-6)
        if len(self._trial_costs) < _TRIALS:  # the first is cold, and any may meet a stall
            self._trial_costs.append(cost / self._verify.shape(rows))
            self._draft = self._like_target(min(self._trial_costs))
        else:
            self._draft.observe(rows, cost)
        self._drafting_time += min(cost, self._draft.cost(2 * self._decoding))  # not catching up

    @contextmanager
    def verifying(self, rows: int, decode_only: bool) -> Iterator[None]:
        start = self._clock()
        yield
        elapsed = self._clock() - start
        if decode_only:
            self._verify.observe(rows, elapsed)
            self._streak = self._streak + 1 if rows > self._decoding else 0
            time = self._verify.shape(rows) + self._drafting_time
            self._tokens += _RATE * (self._expected / self._decoding - self._tokens)
            self._plain_tokens += _RATE * (
                time / self._verify.shape(self._decoding) - self._plain_tokens
            )

    def observe(self, parent: Node, token: int) -> None:
        self._acceptance.observe(parent, token)
        if parent.expanded:
            guesses = [node for node in parent.children.values() if node.confidence]
            best = max(guesses, key=lambda node: node.confidence, default=None)
            self._yield_weight = min(self._yield_weight + 1, _YIELD_MEMORY)
            right = best is not None and best.token == token
            self._yield += (right - self._yield) / self._yield_weight

    def _like_target(self, share: float) -> CostCurve:
        return CostCurve({rows: share * self._verify.shape(rows) for rows in KNOTS}, 0.1)

    def _worth_expanding(self, nodes: list[Node], price: float) -> list[Node]:
        cost = self._draft.cost

        def gain(node: Node) -> float:
            uncovered = 1 - sum(child.chance for child in node.children.values())
            return (node.reach * self._yield - price * self._row_cost) * uncovered

        nodes = sorted(nodes, key=gain, reverse=True)
        return nodes[: _best_count([*map(gain, nodes)], lambda n: price * cost(n) if n else 0.0)]


def _best_count(gains: list[float], cost: Callable[[int], float]) -> int:
    """How many of the falling `gains` to take, for the most gain over cost."""
    profits = [gain - cost(count) for count, gain in enumerate(accumulate(gains, initial=0.0))]
    return profits.index(max(profits))
