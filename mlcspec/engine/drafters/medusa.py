"""Medusa: head k reads the state that chose the root, and predicts the token k + 1 after it."""

from collections.abc import Sequence
from functools import partial

from mlcspec.artifact.library import NO_TOKEN
from mlcspec.engine.drafters.levels import LevelDrafter, Step
from mlcspec.engine.request import Request
from mlcspec.engine.speculation.tree import Node
from mlcspec.runtime.draws import Draw
from mlcspec.runtime.heads import MedusaModel
from mlcspec.runtime.logits import Columns, DeviceLogits
from mlcspec.runtime.queue import Value
from mlcspec.runtime.rows import Rows


class MedusaDrafter(LevelDrafter):
    model_type = MedusaModel
    runs_nodes = False

    model: MedusaModel
    _states: Sequence[Value]  # by head
    _row_of: dict[Request, int]

    @property
    def max_depth(self) -> int:  # type: ignore[override]
        assert self.model.spec.medusa
        return self.model.spec.medusa.heads

    def first_logits(self, rows: Rows, columns: Columns) -> DeviceLogits:
        return self.model.logits(self.model.head_states([0]), 0, [0], columns)

    def expand(self, nodes: list[Node], columns: Columns) -> Step:
        head = nodes[0].depth
        if head == 0:
            self._states = self.model.head_states([node.request.slots[-2] for node in nodes])
            self._row_of = {node.request: row for row, node in enumerate(nodes)}
        rows = [self._row_of[node.request] for node in nodes]
        return partial(self.model.logits, self._states, head, columns=columns), rows

    def draw_after(self, node: Node, count: int) -> Draw:
        """A head does not see the path, so one answer serves all of a request's nodes."""
        return node.request.sampler.draw([NO_TOKEN] * node.depth, count)
