"""Gemma 4's assistants. They read their target's KV and keep none, so they need no prefill.

A row joins a token's embedding to the state before it, as in EAGLE. But however deep its token
lies, it stands where the root does, and sees only what the target has run.
"""

from functools import cached_property, partial

import numpy as np

from mlcspec.artifact.layout import PADDING_ID, TILE, padded
from mlcspec.artifact.library import MAX_RANKED
from mlcspec.engine.drafters.eagle import EagleDrafter
from mlcspec.engine.drafters.levels import Step
from mlcspec.engine.drafters.shortlist import of_one_caller
from mlcspec.engine.speculation.tree import Node, likeliest
from mlcspec.runtime.draws import Draw
from mlcspec.runtime.logits import Columns


class AssistantDrafter(EagleDrafter):
    skipped = 0

    def with_slots(self, nodes: list[Node]) -> list[Node]:
        """Its draft tokens do not see each other, so they need none."""
        return likeliest(nodes)[: self.max_rows] if len(nodes) > self.max_rows else nodes

    def expand(self, nodes: list[Node], columns: Columns) -> Step:
        model, batch, rows = self.model, self.new_batch(), range(len(nodes))
        for node in nodes:
            batch.add_read_only(node)
        if nodes[0].parent is None:
            features = model.read_features([node.request.slots[-2] for node in nodes])
            self._states = model.draft_forward(batch, features, rows)
        else:
            parents = [self._row_of[node.parent] for node in nodes]
            self._states = model.draft_forward(batch, model.feed_back(self._states), parents)
        self._row_of = dict(zip(nodes, rows, strict=True))
        # The host picks the clusters, which would take a wait at each step.
        if not self.looks_ahead and of_one_caller(node.request for node in nodes):
            columns = self._likely_columns(rows) or columns
        return partial(model.logits, self._states, columns=columns), rows

    def _likely_columns(self, rows: range) -> Columns | None:
        """Those of each row's best clusters, if its outputs lie in clusters."""
        model, eagle = self.model, self.model.spec.eagle
        if not (eagle and eagle.clusters) or len(rows) > model.max_scored:
            return None
        scores = model.project(self._states, rows, self._clusters, "project_clusters")
        draws = [Draw(min(eagle.best_clusters, MAX_RANKED))] * len(rows)
        best = [clusters for clusters, _ in model.draws.best(scores, draws)]
        size = model.output_size // eagle.clusters
        outputs = np.unique(best).clip(0)[:, None] * size + np.arange(size)
        return self.shortlist.out_tiles(np.unique(outputs // TILE))

    @cached_property
    def _clusters(self) -> Columns:
        assert self.model.spec.eagle
        count = self.model.spec.eagle.clusters
        ids = np.arange(padded(count), dtype=np.int32)
        ids[count:] = PADDING_ID
        return self.model.columns(ids.reshape(-1, TILE))
