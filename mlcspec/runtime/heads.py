"""Each kind of draft head's calls. A head reads the states that its target has tapped."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from mlcspec.artifact.library import function_name
from mlcspec.runtime.logits import Columns, DeviceLogits
from mlcspec.runtime.model import Model
from mlcspec.runtime.queue import Value
from mlcspec.runtime.rows import Rows


class HeadModel(Model):
    """It borrows from its target whichever of the embedding and the output matrix it lacks."""

    _target: Model

    @cached_property
    def _tensor_names(self) -> set[str]:
        return {name.rpartition(".")[2] for name in self.spec.tensors()}

    @property
    def lm_head(self) -> Model:
        return self if "output" in self._tensor_names else self._target

    @property
    def embedding(self) -> Model:
        return self if "embedding" in self._tensor_names else self._target

    def read_features(self, slots: Sequence[int], function: str = "read") -> Value:
        """The head's input states, from the target's at these slots."""
        inputs = self._target.caches.features, np.array(slots, np.int32)
        return self.call(function_name(self.spec, function), *inputs)


class EagleModel(HeadModel):
    """EAGLE heads of both generations, MTP layers and Gemma 4's assistants."""

    def draft_forward(self, rows: Rows, states: Value, picks: Sequence[int]) -> Value:
        """The next states, from the rows' tokens and from states[picks]."""
        inputs = self.embed_rows(rows), states, np.array(picks, np.int32)
        return self._run(rows, function_name(self.spec, "forward"), *inputs)

    def logits(self, states: Value, picks: Sequence[int], columns: Columns) -> DeviceLogits:
        if self.spec.norms_to_score and self.lm_head is not self:
            states = self.call("finish", states)
        return self.lm_head.project(states, picks, columns)

    def feed_back(self, states: Value) -> Value:
        """An assistant's states, as wide as its target's."""
        return self.call("feed_back", states)


class MedusaModel(HeadModel):
    def head_states(self, slots: Sequence[int]) -> Sequence[Value]:
        assert self.spec.medusa
        states = self.read_features(slots, "forward")
        return [self.queue.item(states, head) for head in range(self.spec.medusa.heads)]

    def logits(
        self, states: Sequence[Value], head: int, picks: Sequence[int], columns: Columns
    ) -> DeviceLogits:
        own_matrix = self.spec.medusa and self.spec.medusa.output == "per_head"
        function = f"project_{head}" if own_matrix else "project"
        return self.lm_head.project(states[head], picks, columns, function)
