"""Block drafts: DFlash, DFlash 2 and DSpark. One pass guesses a whole chain.

Each token of the chain has its runners-up beside it, as leaves.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

from mlcspec.artifact.library import MAX_RANKED, NO_TOKEN
from mlcspec.engine.drafters.base import ModelDrafter
from mlcspec.engine.request import Request
from mlcspec.engine.speculation.policy import Policy
from mlcspec.engine.speculation.tree import Node
from mlcspec.runtime.block_draft import Block, BlockModel
from mlcspec.runtime.draws import Candidates, Draw, Drawn
from mlcspec.runtime.queue import Value

_LEAST_ROWS = 4  # of a block that the budget has shortened


@dataclass
class _Chain:
    """A block, and the places of its draws, by depth."""

    block: Block
    draw: Callable[[Sequence[int], int], Draw]  # of so many tokens, after these guesses
    guesses: list[int] = field(default_factory=list)
    confidences: list[int] = field(default_factory=list)

    def token_before(self, depth: int) -> int:
        return ~self.guesses[depth - 1] if depth else self.block.anchor


class BlockDrafter(ModelDrafter):
    model_type = BlockModel
    shortlists = False  # all of a block's rows share one reading of the output matrix

    model: BlockModel

    @property
    def step_rows(self) -> int:  # type: ignore[override]
        return self.model.block.size

    def time_step(self, count: int = 1) -> float:
        """Its blocks are as long as they can be."""
        block, start = self.model.block, time.perf_counter()
        size = min(max(count, 1 + block.first_guess), block.size)
        chains = [_Chain(Block(0, [0]), lambda _, n: Draw(n)) for _ in range(-(-count // size))]
        with self.model.queue.together():
            self.model.read_context([0], [0])
            self._guess(chains, size, count=1)
        self.model.draws.read()
        return time.perf_counter() - start

    def propose(self, roots: list[Node], policy: Policy) -> None:
        pending = {root: self.pending(root.request)[:-1] for root in roots}
        backlogs = {root: 1 + int(len(pending[root]) * self._context_cost) for root in roots}
        if not (roots := policy.start(backlogs)):
            return
        model, count = self.model, min(policy.width, MAX_RANKED)
        size = policy.block_size(roots, self._sizes, model.block.first_guess)
        roots = roots[: model.max_block_rows // size]
        try:
            with policy.drafting([sum(backlogs[root] - 1 + size for root in roots)]):
                chains = [self._chain(root.request) for root in roots]
                with model.queue.together():
                    self._read_context({root.request: pending[root] for root in roots})
                    self._guess(chains, size, count)
                drawn = model.draws.read()
                for root, chain in zip(roots, chains, strict=True):
                    self._grow_chain(root, chain, drawn, count, policy)
        finally:
            model.draws.clear()

    def pending(self, request: Request) -> range:
        if reach := self.model.reach:  # a slot's keys do not depend on those before it
            request.drafted = max(request.drafted, len(request.tokens) - 1 - reach)
        return super().pending(request)

    @staticmethod
    def _chain(request: Request) -> _Chain:
        return _Chain(Block(request.tokens[-1], request.slots[:-1]), request.sampler.draw)

    def _read_context(self, pending: dict[Request, range]) -> None:
        slots = [request.slots[at] for request, span in pending.items() for at in span]
        positions, step = [at for span in pending.values() for at in span], self.model.max_rows
        for first in range(0, len(slots), step):
            self.model.read_context(slots[first : first + step], positions[first : first + step])
        self.slots.draft_has_kv[slots] = True

    def _guess(self, chains: list[_Chain], size: int, count: int) -> None:
        """Run the blocks, and draw `count` tokens from each row that guesses."""
        model, first = self.model, self.model.block.first_guess
        states = model.block_forward([chain.block for chain in chains], size)
        at_once = model.max_scored // (size - first)
        for start in range(0, len(chains), at_once):
            some = enumerate(chains[start : start + at_once], start)
            rows = [
                (chain, range(index * size + first, (index + 1) * size)) for index, chain in some
            ]
            self._draw_guesses(states, rows, count)
            if model.block.confidence != "none":
                self._draw_confidences(states, rows)

    def _draw_guesses(self, states: Value, rows: list[tuple[_Chain, range]], count: int) -> None:
        model, depths = self.model, len(rows[0][1])
        picks = [row for _, own in rows for row in own]
        logits = model.logits(states, picks, self.shortlist.columns([]))
        for depth in range(depths):
            scored = range(depth, len(picks), depths)
            for index, (chain, _) in enumerate(rows):
                row = index if model.block.transition else scored[index]
                chain.guesses.append(model.draws.add(chain.draw([NO_TOKEN] * depth, count), row))
            if model.block.transition:
                before = [chain.token_before(depth) for chain, _ in rows]
                step = model.after_tokens(logits, scored, states, picks[depth::depths], before)
                model.draws.run(step)
        model.draws.run(logits)

    def _draw_confidences(self, states: Value, rows: list[tuple[_Chain, range]]) -> None:
        # One call takes tokens that the host knows, and the other those that are being drawn.
        for start, stop in pairwise(sorted({0, 1, len(rows[0][1])})):
            asked = [(chain, own[at], at) for chain, own in rows for at in range(start, stop)]
            for index, (chain, _, _) in enumerate(asked):
                chain.confidences.append(self.model.draws.add(Draw(), index))
            picks, before = [row for _, row, _ in asked], [c.token_before(d) for c, _, d in asked]
            self.model.draws.run(self.model.confidence(states, picks, before))

    def _grow_chain(
        self, node: Node, chain: _Chain, drawn: Drawn, count: int, policy: Policy
    ) -> None:
        for depth, place in enumerate(chain.guesses):
            candidates = drawn.candidates(place, count)
            if chain.confidences:
                candidates = _pooled(candidates, drawn.logit(chain.confidences[depth]))
            children = [*self.grow([node], [candidates], policy)]
            if not (children and children[0].can_grow and policy.is_worth_growing(children[0])):
                break
            node = children[0]

    @cached_property
    def _sizes(self) -> list[int]:
        """Of the blocks that the budget chooses from: whole, or halved. Longest first."""
        size = self.model.block.size
        return [size, *(half for n in (1, 2, 3) if (half := -(-size >> n)) >= _LEAST_ROWS)]

    @cached_property
    def _context_cost(self) -> float:
        """Of a token of the context, in rows of a block. It meets only fc and the qkv matrices."""
        spec = self.model.spec
        weights = {name: math.prod(matrix.shape) for name, matrix in spec.matrices().items()}
        layers = sum(count for name, count in weights.items() if name.startswith("layers."))
        read = sum(count for name, count in weights.items() if name.endswith(("fc", ".qkv")))
        return read / (layers + self.model.lm_head.output_size * spec.hidden_size)


def _pooled(candidates: Candidates, log_odds: float) -> Candidates:
    """The best token's chance is the mean of its probability and a confidence head's estimate.

    Only the first knows the request's noise, and only the second how near the target the draft is.
    """
    tokens, (best, *others) = candidates
    chance = (math.exp(min(best, 0)) + (1 + math.tanh(log_odds / 2)) / 2) / 2
    own, rest = (math.log(max(share, 1e-30)) for share in (chance, 1 - chance))
    return tokens, [own, *(min(logprob, rest) for logprob in others)]
