"""A small language model with another tokenizer. Its drafts reach the tree through their text.

A run of its tokens, spelled out and split by the target's tokenizer, is a path in the tree. One
more token may extend that path or change its end, and takes its share of the chance along.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from mlcspec.artifact.sampling import OUTPUT
from mlcspec.engine.drafters.base import usable
from mlcspec.engine.drafters.levels import Level, Step
from mlcspec.engine.drafters.retokenized import RetokenizedText, RetokenizedTexts, tokens_of
from mlcspec.engine.drafters.shortlist import Shortlist
from mlcspec.engine.drafters.small import SmallDrafter
from mlcspec.engine.request import Request
from mlcspec.engine.slots import Slots
from mlcspec.engine.speculation.policy import Policy
from mlcspec.engine.speculation.tree import Node, likeliest
from mlcspec.runtime.draws import Candidates, Drawn
from mlcspec.runtime.logits import Columns
from mlcspec.runtime.model import Model
from mlcspec.text.tokenizer.tokenizer import Tokenizer

# A token, how much of the text it sees, and its branch.
_Row = tuple[RetokenizedText, int, int, list[int]]


@dataclass
class _Run:
    """Of the draft's tokens, after the text."""

    root: Node
    token: int  # the last
    text: bytes
    chance: float
    path: list[Node]
    branch: list[int]  # the slots of the tokens that have been run


class TranslatedDrafter(SmallDrafter):
    def __init__(
        self, model: Model, target: Model, slots: Slots, tokenizers: Sequence[Tokenizer], cut: bool
    ) -> None:
        """`slots` are its own. `tokenizers` are the target's and the draft's."""
        self._target_tokenizer, self._tokenizer = tokenizers
        aliases = _aliases(*tokenizers)
        self._token_of = {int(alias): token for token, alias in enumerate(aliases)}
        ids = model.column_ids(self._tokenizer.has_token)
        ids = np.where(ids < 0, ids, aliases[ids])
        shortlist = Shortlist(model, self._target_tokenizer.has_token, cut, ids)
        super().__init__(model, target, slots, shortlist)
        self._texts = RetokenizedTexts(self._target_tokenizer, self._tokenizer, slots, self.sizes)

    def can_draft(self, request: Request) -> bool:
        has_slots = self._texts.update(request)
        return has_slots and len(self._texts[request].tokens) < self.sizes.context

    def backlog(self, request: Request) -> int:
        text = self._texts[request]
        return len(text.tokens) - self._resumable(text)

    def propose(self, roots: list[Node], policy: Policy) -> None:
        self._texts.drop_ended()
        self._runs = {root: _Run(root, 0, b"", 1.0, [], []) for root in roots}  # by last node
        self._chances: defaultdict[Node, float] = defaultdict(float)  # of all runs through a node
        self._borrowed: list[int] = []
        super().propose(roots, policy)
        self.slots.release(self._borrowed)

    def learn(self, request: Request) -> None:
        self._texts.drop_ended()

    def forget(self) -> None:
        self._texts.drop_ended()
        self.slots.forget_prefixes()

    def expand(self, nodes: list[Node], columns: Columns) -> Step:
        texts = [self._texts[node.request] for node in nodes]
        if nodes[0].parent is None:
            for text in texts:
                text.computed = self._resumable(text)
                self.hybrid.resume(text, text.computed)
            pending = [(t, at) for t in texts for at in range(t.computed, len(t.tokens) - 1)]
            pending += [(text, len(text.tokens) - 1) for text in texts]
            rows: list[_Row] = [(text, text.tokens[at], at + 1, []) for text, at in pending]
            for text in texts:
                text.computed = len(text.tokens)
        elif self.looks_ahead:  # what is drawn there is an alias, and its output is the token
            rows = [
                (text, ~(~node.token + OUTPUT), len(text.tokens), node.branch())
                for text, node in zip(texts, nodes, strict=True)
            ]
        else:
            runs = zip(texts, (self._runs[node] for node in nodes), strict=True)
            rows = [(text, run.token, len(text.tokens), run.branch) for text, run in runs]
        for stop in reversed(range(len(rows), 0, -self.max_rows)):  # the last batch has the nodes
            batch = self.new_batch()
            for text, token, seen, branch in rows[max(0, stop - self.max_rows) : stop]:
                batch.add(token, batch.place_of(text), seen, branch)
            hidden = self.model.forward(batch)
        last = range(len(batch) - len(nodes), len(batch))
        return partial(self.model.project, hidden, columns=columns), last

    def grow(
        self, frontier: list[Node], candidates: list[Candidates], policy: Policy
    ) -> Iterator[Node]:
        runs, self._runs = [self._runs[node] for node in frontier], {}
        for longer in self._extend_all(runs, candidates, policy):
            for run in longer.values():
                if run.path:  # the likeliest to end at a node comes first, and stands for it
                    self._runs.setdefault(run.path[-1], run)
        return iter(self._runs)

    def fill_in(self, levels: list[Level], drawn: Drawn, count: int, policy: Policy) -> None:
        """What was foreseen stands for runs, and not for nodes."""
        longer: dict[Node | None, dict[int, _Run]] = {}
        for level in levels:
            runs: dict[Node, _Run] = {}
            for node in level:
                if node.parent is None:
                    runs[node] = self._runs[node]
                elif run := longer.get(node.parent, {}).get(drawn.token(~node.token)):
                    runs[node] = run
            candidates = [drawn.candidates(level[node], count) for node in runs]
            extended = self._extend_all([*runs.values()], candidates, policy)
            longer = dict(zip(runs, extended, strict=True))

    def _extend_all(
        self, runs: list[_Run], candidates: list[Candidates], policy: Policy
    ) -> list[dict[int, _Run]]:
        """Each run by each of its candidates, by alias."""
        longer = []
        for run, own in zip(runs, candidates, strict=True):
            (run.path or [run.root])[-1].expanded = True
            longer.append(
                {
                    alias: self._extended(run, self._token_of[alias], chance, policy.height)
                    for alias, chance in usable(*own)
                }
            )
        for node, chance in self._chances.items():
            assert node.parent
            whole = self._chances.get(node.parent, 1.0)
            node.evidence["draft"] = min(max(chance, 0) / max(whole, 1e-9), 1.0)
        policy.estimate(self._chances)
        return longer

    def with_slots(self, nodes: list[Node]) -> list[Node]:
        if self.looks_ahead:
            return super().with_slots(nodes)
        nodes = likeliest(nodes)[: self.max_nodes]
        for node in nodes:
            self._borrowed.append(slot := self.slots.take())
            self._runs[node].branch.append(slot)
        return nodes

    def _resumable(self, text: RetokenizedText) -> int:
        return self.hybrid.resumable(text, text.slots[: text.computed])

    def _extended(self, run: _Run, token: int, chance: float, height: int) -> _Run:
        text, chance = run.text + self._tokenizer.token_bytes(token), run.chance * chance
        node = run.root
        for piece in tokens_of(self._target_tokenizer, text)[:height]:
            if node.can_grow:
                node.expanded, node = True, node.child(piece)
        for step in run.path:
            self._chances[step] -= chance
        for step in (path := node.path()):
            self._chances[step] += chance
        return _Run(run.root, token, text, chance, path, [*run.branch])


def _aliases(target: Tokenizer, draft: Tokenizer) -> NDArray[np.int32]:
    """For each of the draft's ids, the target's of that spelling, or else one that it lacks.

    Sampling noise goes by id, so under its alias a token draws what it will draw in the target.
    """
    ids = {target.token_bytes(token): token for token in target.token_ids.tolist()}
    spellings = enumerate(map(draft.token_bytes, range(draft.vocab_size)))
    return np.array([ids.get(text, target.vocab_size + t) for t, text in spellings], np.int32)
