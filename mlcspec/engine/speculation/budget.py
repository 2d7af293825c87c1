"""The measured budget: draft and verify only the nodes that are expected to save time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate

from mlcspec.engine.request import Request
from mlcspec.engine.speculation.acceptance import Acceptance, HitRates
from mlcspec.engine.speculation.costs import ContextCost, CostCurve
from mlcspec.engine.speculation.pacing import Pacing
from mlcspec.engine.speculation.policy import Policy, Proposer
from mlcspec.engine.speculation.price import Price
from mlcspec.engine.speculation.rests import RestLog
from mlcspec.engine.speculation.tree import Node, likeliest_of_trees

Clock = Callable[[], float]

_GOOD_HIT_RATE = 0.8
_BEST_CHANCE_RATE = 0.05
_MAX_FRONTIER = 16
_PROBED_ROWS = 2  # verified whatever they seem to cost, which tests that estimate too
_USUAL_STEP_ROWS = 8  # for a request. More are catching up, which says nothing of the next round


class Budget(Policy):
    def __init__(
        self,
        verify: Mapping[int, float],
        clock: Clock,
        *,
        draft: Mapping[int, float] | None = None,
        context: ContextCost | None = None,
        depths: int = 1,
        width: int | None = None,
        nodes: int | None = None,
    ) -> None:
        """`verify` and `draft`: the seconds of a pass and of a draft model's step, by rows."""
        self.width, self.height, self._max_nodes = width or 4, 32, (nodes or 64) - 1
        self._clock, self._context = clock, context
        self._price = price = Price(CostCurve(verify, scale_rate=0.25))
        steps = {rows: price.passes(seconds) for rows, seconds in (draft or verify).items()}
        self._draft = CostCurve(steps, scale_rate=0.15)
        self._pacing = Pacing(price)
        self._acceptance, self._hit_rates = Acceptance(depths), HitRates()
        self._best_chance = _GOOD_HIT_RATE  # what a draft's best token has lately been given
        self._usual_step_rows, self._rests = _USUAL_STEP_ROWS, RestLog() if draft else None

    def begin_round(self, decoding: int, rows: int, contexts: Sequence[int] = ()) -> None:
        price = self._price
        if self._context:
            price.verify.attention = self._context.of(contexts)
        price.begin_round(decoding, rows)
        self.min_path_prob = max(Policy.min_path_prob, price.cheapest_row)
        self._roots: list[Node] = []
        self._chosen: list[Node] = []
        self._probing = False
        self._drafting_time = self._stepping_seconds = self._expected = self._saving = 0.0

    def run_drafter(self, drafter: Proposer, roots: list[Node]) -> None:
        """Credit it with the time that its tokens should save, less its time on the host."""
        if self.min_path_prob >= 1:
            self._explain_rest(roots[0].request, 1, self._price.cheapest_row)
        if self.min_path_prob >= 1 or self._pacing.resting or not self._pacing.affords(drafter):
            return
        self._roots = roots
        start, before = self._clock() - self._stepping_seconds, self._saving
        drafter.propose(roots, self)
        self._choose()
        spent = self._price.passes(self._clock() - self._stepping_seconds - start)
        self._drafting_time += spent
        self._pacing.settle(drafter, max(self._saving - before, 0) - spent)

    def estimate(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            node.chance = self._acceptance.chance(node)

    def start(self, backlogs: Mapping[Node, int]) -> list[Node]:
        if not backlogs:
            return []
        price, cost, count = self._price, self._draft.cost, len(backlogs)
        first_row = price.row_time(2 * price.decoding)

        def saving(right: float) -> float:
            """On each token, by drafting one deep, with both of a round's tokens run."""
            return (right / price.plain - first_row - cost(2 * count) / count) / (1 + right)

        def pays(request: Request, backlog: int) -> bool:
            """Catching up is charged before it is spent, to the rest of this answer."""
            saved = saving(self._hit_rates.of(request)) * self._pacing.horizon(request)
            return saved > cost(backlog) - cost(1)

        if paying := [root for root, backlog in backlogs.items() if pays(root.request, backlog)]:
            return self._worth_expanding(paying, price.plain, price.plain * first_row)
        root = min(backlogs, key=backlogs.__getitem__)
        needed = price.plain * (first_row + cost(2 * count) / count)
        self._explain_rest(root.request, backlogs[root], needed)
        hope = saving(_GOOD_HIT_RATE)
        self._probing = self._pacing.grants_probe(root.request, cost(backlogs[root]), hope)
        return [root] if self._probing else []

    def frontier(self, newest: list[Node], free: bool) -> list[Node]:
        price = self._price
        chosen = self._worth_expanding(newest, price.current, self._entry_prob())
        return chosen[: _MAX_FRONTIER * price.decoding]

    def forecast(self, parents: list[Node], free: bool) -> dict[Node, int]:
        """A chain, as far as its tokens are likely to get rows and to repay their steps."""
        price, count = self._price, len(parents)
        chances = (min(self._hit_rates.of(node.request), self._best_chance) for node in parents)
        children = [*map(Node.foreseen_child, parents, chances)]
        taken, cost = count * children[0].depth, price.of_draft_tokens
        row = max(self.min_path_prob, (cost(taken + count) - cost(taken)) / count)
        chosen = {*self._worth_expanding(children, price.current, row)}
        return {child: 0 for child in children if child in chosen}

    def block_size(self, roots: list[Node], sizes: Sequence[int], spare_rows: int) -> int:
        """The one whose guesses promise the most beyond the cost of drafting and verifying them."""
        price, count = self._price, len(roots)
        rates = [self._hit_rates.of(root.request) for root in roots]
        costs = [price.of_draft_tokens(depth * count) for depth in range(sizes[0] + 1)]
        gains = (
            max(sum(rate**depth for rate in rates) - (costs[depth] - costs[depth - 1]), 0)
            for depth in range(1, len(costs))
        )
        totals = [0.0, *accumulate(gains)]

        def profit(size: int) -> float:
            return totals[size - spare_rows] - price.current * self._draft.cost(size * count)

        size = max(sizes, key=profit)
        self._usual_step_rows = max(size, _USUAL_STEP_ROWS)
        return size

    def is_worth_growing(self, node: Node) -> bool:
        return node.path_prob > Policy.min_path_prob

    def select(self, roots: list[Node]) -> list[Node]:
        return self._chosen

    @contextmanager
    def drafting(self, steps: Sequence[int]) -> Iterator[None]:
        start = self._clock()
        yield
        seconds = self._clock() - start
        self._stepping_seconds += seconds
        cost, usual = self._draft.cost, self._usual_step_rows * self._price.decoding
        share = cost(longest := max(steps)) / sum(map(cost, steps))
        self._draft.observe(longest, self._price.passes(seconds) * share)
        self._drafting_time += sum(cost(min(rows, usual)) for rows in steps)
        if self._probing:
            self._pacing.settle_probe(-sum(map(cost, steps)))

    @contextmanager
    def verifying(self, rows: int, decode_only: bool) -> Iterator[None]:
        if probed := self._probed():
            self._pacing.settle_probe(-len(probed) * self._price.row_time(len(self._chosen)))
        start = self._clock()
        yield
        if decode_only:
            self._price.end_round(rows, self._clock() - start, self._drafting_time, self._expected)
            self._pacing.end_round(drafted=rows > self._price.decoding)

    def observe(self, parent: Node, token: int) -> None:
        self._acceptance.observe(parent, token)
        self._hit_rates.observe(parent, token)
        if self._probing and parent.children.get(token) in self._probed():
            self._pacing.settle_probe(1 / self._price.plain)
        if parent.expanded and parent.children:
            best = max(child.chance for child in parent.children.values())
            self._best_chance += _BEST_CHANCE_RATE * (best - self._best_chance)

    def learn(self, request: Request) -> None:
        self._hit_rates.learn(request)
        self._pacing.learn(request)

    def _explain_rest(self, request: Request, backlog: int, needed: float) -> None:
        """`needed` is the hit rate at which a guess would just pay for its step and its row."""
        if not (rests := self._rests) or self._price.rows > self._price.decoding:
            return  # a round that also prefills says nothing of the next
        if (hit_rate := self._hit_rates.of(request)) > needed:
            rests.short_answer(self._draft.cost(backlog), self._pacing.horizon(request))
        elif self._price.decoding > 1:
            rests.crowded(self._price.decoding)
        elif needed >= 1:
            rests.too_slow(needed)
        else:
            rests.seldom_right(hit_rate, needed)

    def _probed(self) -> list[Node]:
        """The nodes that have a row only because of a probe."""
        return [n for n in self._chosen if n.evidence.keys() == {"draft"}] if self._probing else []

    def _choose(self) -> None:
        """The nodes so far that are worth their rows, and the accepted tokens expected of them."""
        price = self._price
        best = likeliest_of_trees(self._roots, self._max_nodes)
        # A row that the curve shows as free still takes the host's time.
        nodes = [node for node in best if node.path_prob > Policy.min_path_prob]
        gains = [node.path_prob for node in nodes]
        count = _best_count(gains, price.of_draft_tokens) if gains else 0
        if self._probing:
            count = max(count, min(_PROBED_ROWS, len(nodes)))
        self._chosen, self._expected = nodes[:count], sum(gains[:count])
        rows_time = count * price.row_time(count) if count else 0.0
        self._saving = self._expected / price.current - rows_time

    def _entry_prob(self) -> float:
        """What a new node must beat: the price of the next rows, or the worst node with a row."""
        self._choose()
        count, cost = len(self._chosen), self._price.of_draft_tokens
        # The first of them may be a step up in cost, which those after it would share.
        shared = ((cost(count + more) - cost(count)) / more for more in range(1, 5))
        return max(Policy.min_path_prob, min([*shared, *(n.path_prob for n in self._chosen[-1:])]))

    def _worth_expanding(self, nodes: list[Node], price: float, row: float) -> list[Node]:
        """`price` of time, and that of a `row`, in tokens."""
        cost = self._draft.cost

        def gain(node: Node) -> float:
            # A sure child from lookup leaves a model little to add, and doubtful ones nearly all.
            uncovered = 1 - sum(child.chance**2 for child in node.children.values())
            return (node.path_prob * self._hit_rates.of(node.request) - row) * max(uncovered, 0)

        nodes = sorted(nodes, key=gain, reverse=True)
        return nodes[: _best_count([*map(gain, nodes)], lambda n: price * cost(n) if n else 0.0)]


def _best_count(gains: list[float], cost: Callable[[int], float]) -> int:
    """How many of the falling `gains` to take, for the most gain over cost."""
    profits = [gain - cost(count) for count, gain in enumerate(accumulate(gains, initial=0.0))]
    return profits.index(max(profits))
