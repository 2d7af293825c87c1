"""A small language model with the target's tokenizer."""

from functools import partial

from mlcspec.engine.drafters.base import LevelDrafter, Step
from mlcspec.engine.request import Request
from mlcspec.engine.speculation.tree import Node
from mlcspec.runtime.logits import Columns, DeviceLogits
from mlcspec.runtime.rows import Rows


class SmallDrafter(LevelDrafter):
    def can_draft(self, request: Request) -> bool:
        return len(request.tokens) < (self.model.spec.context_size or 0)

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
                self.slots.draft_has_kv[node.slot] = True  # it stays right if it is accepted
            hidden = self.model.forward(batch)
        rows = range(len(batch) - len(nodes), len(batch))
        return partial(self.model.project, hidden, columns=columns), rows
