"""A small language model with the target's tokenizer."""

from collections.abc import Sequence
from functools import partial

from mlcspec.engine.batch import Batch
from mlcspec.engine.drafters.excerpts import Excerpt, ExcerptBatch, ExcerptSizes
from mlcspec.engine.drafters.levels import LevelDrafter, Step
from mlcspec.engine.drafters.shortlist import Shortlist
from mlcspec.engine.request import Request
from mlcspec.engine.slots import Slots
from mlcspec.engine.speculation.policy import Policy
from mlcspec.engine.speculation.tree import Node
from mlcspec.engine.without_images import Drafted
from mlcspec.runtime.logits import Columns, DeviceLogits
from mlcspec.runtime.model import Model
from mlcspec.runtime.rows import Rows


class SmallDrafter(LevelDrafter):
    def __init__(self, model: Model, target: Model, slots: Slots, shortlist: Shortlist) -> None:
        super().__init__(model, target, slots, shortlist)
        self.sizes = ExcerptSizes(model.spec.context_size or 0)
        self._excerpts: dict[Request, Excerpt] = {}  # of this round

    def text_of(self, request: Request) -> Drafted:
        return request.without_images

    def can_draft(self, request: Request) -> bool:
        fits = len(request.without_images.tokens) < self.sizes.context
        return fits or self._takes_excerpt(request)

    def backlog(self, request: Request) -> int:
        if not self._takes_excerpt(request):
            return super().backlog(request)
        self._excerpts[request] = Excerpt(request.without_images, self.slots, self.sizes)
        return len(self._excerpts[request].pending)

    def propose(self, roots: list[Node], policy: Policy) -> None:
        super().propose(roots, policy)
        self._excerpts.clear()

    def take_pending(self, request: Request) -> Sequence[int]:
        if not (excerpt := self._excerpts.get(request)):
            return super().take_pending(request)
        slots = request.without_images.slots
        for position in excerpt.pending:
            is_start = position < self.sizes.start
            self.slots.draft_has_kv[slots[position]] = 1 if is_start else excerpt.mark
        return excerpt.pending

    def new_batch(self) -> Batch:
        self._batch = ExcerptBatch(self._excerpts, self._batch)
        return self._batch

    def _takes_excerpt(self, request: Request) -> bool:
        """A recurrent state cannot skip tokens."""
        length = len(request.without_images.tokens)
        return self.sizes.is_long(length) and not self.model.spec.is_recurrent

    def first_logits(self, rows: Rows, columns: Columns) -> DeviceLogits:
        return self.model.project(self.model.forward(rows), [0], columns)

    def expand(self, nodes: list[Node], columns: Columns) -> Step:
        if nodes[0].parent is None:
            for batch, _ in self.catch_up(nodes):
                hidden = self.model.forward(batch)
        else:
            batch = self.new_batch()
            for node in nodes:
                batch.add_node(node)
                excerpt = self._excerpts.get(node.request)  # its KV stays right if it is accepted
                self.slots.draft_has_kv[node.slot] = excerpt.mark if excerpt else 1
            hidden = self.model.forward(batch)
        rows = range(len(batch) - len(nodes), len(batch))
        return partial(self.model.project, hidden, columns=columns), rows
