"""The tree growing of all draft models that take one step for each level."""

import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence

from mlcspec.artifact.library import MAX_RANKED
from mlcspec.artifact.sampling import TOKEN_FIELDS
from mlcspec.engine.batch import Batch
from mlcspec.engine.drafters.base import ModelDrafter
from mlcspec.engine.drafters.shortlist import Shortlist
from mlcspec.engine.request import Request
from mlcspec.engine.slots import Slots
from mlcspec.engine.speculation.policy import Policy
from mlcspec.engine.speculation.timing import chain_of
from mlcspec.engine.speculation.tree import Node, likeliest
from mlcspec.runtime.draws import Draw, Drawn
from mlcspec.runtime.logits import Columns, DeviceLogits
from mlcspec.runtime.model import Model
from mlcspec.runtime.rows import Rows

Project = Callable[[Sequence[int]], DeviceLogits]  # some rows of a step
Step = tuple[Project, Sequence[int]]  # and the row of each node that it expands
Level = dict[Node, int]  # those nodes, and the places of their draws


class LevelDrafter(ModelDrafter):
    """Grows every request's tree a level at a time, with one batch for each level.

    Where the device would have to be waited for, all levels are planned and sent at once. A node's
    token is then ~place, where the step before draws it.
    """

    max_depth = 1 << 30
    runs_nodes = True  # each node that it expands takes a row and a KV slot

    def __init__(self, model: Model, target: Model, slots: Slots, shortlist: Shortlist) -> None:
        super().__init__(model, target, slots, shortlist)
        self.looks_ahead = model.device.is_asynchronous and model.follows
        self._batch: Batch | None = None  # the round's latest

    @abstractmethod
    def expand(self, nodes: list[Node], columns: Columns) -> Step:
        """Run nodes of one depth: roots, or children of the last call's."""

    @abstractmethod
    def first_logits(self, rows: Rows, columns: Columns) -> DeviceLogits:
        """One row of logits, after a step on rows in the first slots. It is run to be timed."""

    def time_step(self, count: int = 1) -> float:
        rows, start = chain_of(count, vocabulary=self.target.output_size), time.perf_counter()
        with self.model.queue.together():
            self.model.draws.add(Draw(), 0)
            self.model.draws.run(self.first_logits(rows, self.shortlist.columns([])))
        self.model.draws.read()
        return time.perf_counter() - start

    def propose(self, roots: list[Node], policy: Policy) -> None:
        eligible = (root for root in roots if self.can_draft(root.request))
        backlogs = {root: self.backlog(root.request) for root in eligible}
        if frontier := policy.start(backlogs):
            grow = self._grow_at_once if self.looks_ahead else self._grow_by_level
            try:
                grow(frontier, sum(backlogs[root] for root in frontier), policy)
            finally:
                self.model.draws.clear()
                self._batch = None
        self.hybrid.settle()

    def _grow_by_level(self, frontier: list[Node], rows: int, policy: Policy) -> None:
        count, levels = min(policy.width, MAX_RANKED), min(policy.height, self.max_depth)
        columns = None
        while frontier:
            with policy.drafting([rows]):
                columns = columns or self.shortlist.columns([root.request for root in frontier])
                with self.model.queue.together():
                    level = self._draw(frontier, columns, count)
                newest = self._add_children(level, self.model.draws.read(), count, policy)
                if not (levels := levels - 1):
                    break
                frontier = policy.frontier(newest, not self.runs_nodes)
                if self.runs_nodes:
                    frontier = self.with_slots(frontier)
            rows = len(frontier)

    def _grow_at_once(self, roots: list[Node], rows: int, policy: Policy) -> None:
        count, steps, levels = min(policy.width, MAX_RANKED), [rows], list[Level]()
        foreseen: list[Node] = []
        try:
            with policy.drafting(steps):
                columns, frontier = self.shortlist.columns([root.request for root in roots]), roots
                with self.model.queue.together():
                    while frontier:
                        levels.append(self._draw(frontier, columns, count))
                        if frontier := self._foresee(levels, policy):
                            foreseen += frontier
                            steps.append(len(frontier))
                self.fill_in(levels, self.model.draws.read(), count, policy)
        finally:
            self.slots.release([node.slot for node in foreseen if node.slot is not None])

    def _foresee(self, levels: list[Level], policy: Policy) -> list[Node]:
        """The nodes of the next step."""
        if len(levels) >= min(policy.height, self.max_depth):
            return []
        level, nodes = levels[-1], []
        for node, rank in policy.forecast([*level], not self.runs_nodes).items():
            if node.can_grow and node.parent:
                node.token = ~(level[node.parent] + rank * TOKEN_FIELDS)
                nodes.append(node)
        del nodes[max(self.model.draws.capacity - sum(map(len, levels)), 0) :]
        return self.with_slots(nodes) if self.runs_nodes else nodes

    def fill_in(self, levels: list[Level], drawn: Drawn, count: int, policy: Policy) -> None:
        """Grow the trees, whose nodes take the place of those that were foreseen."""
        actual: dict[Node | None, Node] = {root: root for root in levels[0]}
        newest = self._add_children(levels[0], drawn, count, policy)
        for foreseen in levels[1:]:
            level: Level = {}
            if self.runs_nodes:
                for node, place in foreseen.items():
                    parent = actual.get(node.parent)
                    if child := parent and parent.children.get(drawn.token(~node.token)):
                        child.slot, node.slot = node.slot, None
                        actual[node], level[child] = child, place
            else:
                places = {node.request: place for node, place in foreseen.items()}
                frontier = policy.frontier(newest, free=True)
                level = {node: places[node.request] for node in frontier if node.request in places}
            newest = self._add_children(level, drawn, count, policy)

    def _draw(self, nodes: list[Node], columns: Columns, count: int) -> Level:
        """Run the nodes, and draw their children. Those that share a row share a draw."""
        (project, rows), draws = self.expand(nodes, columns), self.model.draws
        askers, places = dict(zip(rows, nodes, strict=True)), {}
        distinct = [*askers]
        for first in range(0, len(distinct), self.model.max_scored):
            picks = distinct[first : first + self.model.max_scored]
            for index, row in enumerate(picks):
                places[row] = draws.add(self.draw_after(askers[row], count), index)
            draws.run(project(picks))
        return {node: places[row] for node, row in zip(nodes, rows, strict=True)}

    def draw_after(self, node: Node, count: int) -> Draw:
        """The target's own, so a good draft tends to draw the target's token."""
        return node.draw(count)

    def _add_children(self, level: Level, drawn: Drawn, count: int, policy: Policy) -> list[Node]:
        candidates = [drawn.candidates(place, count) for place in level.values()]
        return [node for node in self.grow([*level], candidates, policy) if node.can_grow]

    def new_batch(self) -> Batch:
        """A round's batches share one table of slots."""
        self._batch = Batch(self.skipped, self._batch)
        return self._batch

    def backlog(self, request: Request) -> int:
        return len(self.pending(request))

    def catch_up(self, roots: Sequence[Node]) -> Iterator[tuple[Batch, list[int]]]:
        """Batches of the pending tokens, each with the slots of the tokens before them.

        The last batch ends with the roots. Prefill is lazy, so a paused draft costs nothing.
        """
        earlier = []
        for request in (root.request for root in roots):
            earlier += [(request, position) for position in self.take_pending(request)[:-1]]
        tokens = earlier + [(r.request, len(self.text_of(r.request).tokens) - 1) for r in roots]
        for stop in reversed(range(len(tokens), 0, -self.max_rows)):
            batch, chunk = self.new_batch(), tokens[max(0, stop - self.max_rows) : stop]
            for request, position in chunk:
                batch.add_token(request, position)
            yield batch, [request.slots[position - 1] for request, position in chunk]

    def take_pending(self, request: Request) -> Sequence[int]:
        """Its pending positions, which are about to be run."""
        pending, text = self.pending(request), self.text_of(request)
        self.hybrid.resume(text, pending.start)
        for slot in text.slots[pending.start :]:
            self.slots.draft_has_kv[slot] = True
        return pending

    def with_slots(self, nodes: list[Node]) -> list[Node]:
        """When slots or rows run short, the draft shrinks."""
        if len(nodes) > self.max_nodes:
            kept = set(likeliest(nodes)[: self.max_nodes])
            nodes = [node for node in nodes if node in kept]
        for node in nodes:
            node.slot = self.slots.take()
        return nodes

    @property
    def max_nodes(self) -> int:
        """For the nodes of the next step."""
        return min(self.slots.available, self.max_rows, self.hybrid.max_draft_tokens)
