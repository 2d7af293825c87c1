"""EAGLE heads of both generations and MTP layers, which differ only inside their libraries.

A token's row joins its embedding to the state before it: the target's for committed tokens, the
head's own for draft tokens. So an accepted token is run again, from the target's state.
"""

from functools import partial

from mlcspec.engine.batch import Batch, SeeingBatch
from mlcspec.engine.drafters.levels import LevelDrafter, Step
from mlcspec.engine.speculation.tree import Node
from mlcspec.runtime.heads import EagleModel
from mlcspec.runtime.logits import Columns, DeviceLogits
from mlcspec.runtime.queue import Value
from mlcspec.runtime.rows import Rows


class EagleDrafter(LevelDrafter):
    model_type = EagleModel
    skipped = 1  # no state precedes the first token

    model: EagleModel
    _states: Value  # of the last level
    _row_of: dict[Node | None, int]

    def first_logits(self, rows: Rows, columns: Columns) -> DeviceLogits:
        states = self.model.draft_forward(rows, self.model.read_features([0]), [0] * len(rows))
        return self.model.logits(states, [0], columns)

    def new_batch(self) -> Batch:
        if not self.vision:
            return super().new_batch()
        self._batch = SeeingBatch(self.vision, self.skipped, self._batch)
        return self._batch

    def expand(self, nodes: list[Node], columns: Columns) -> Step:
        model = self.model
        if nodes[0].parent is None:
            for batch, slots_before in self.catch_up(nodes):
                features = model.read_features(slots_before)
                self._states = model.draft_forward(batch, features, range(len(batch)))
        else:
            batch, parents = self.new_batch(), [self._row_of[node.parent] for node in nodes]
            for node in nodes:
                batch.add_node(node)
            self._states = model.draft_forward(batch, self._states, parents)
        rows = range(len(batch) - len(nodes), len(batch))
        self._row_of = dict(zip(nodes, rows, strict=True))
        return partial(model.logits, self._states, columns=columns), rows
