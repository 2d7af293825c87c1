"""What to draft and what to verify. A policy changes the speed, never the output."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import groupby
from typing import Protocol

from mlcspec.engine.request import Request
from mlcspec.engine.speculation.tree import Node, likeliest, likeliest_of_trees

_USUAL_CHANCES = (0.65, 0.12, 0.05, 0.03)  # of a draft's best candidates


class Proposer(Protocol):
    def propose(self, roots: list[Node], policy: "Policy") -> None: ...


class Policy(ABC):
    width: int  # children that a draft model proposes for a node
    height: int
    min_path_prob = 0.03  # a draft token less likely than this is not worth a row

    def begin_round(self, decoding: int, rows: int, contexts: Sequence[int] = ()) -> None:  # noqa: B027
        """`rows` are in the pass already, `decoding` of them roots, after so many tokens each."""

    def run_drafter(self, drafter: Proposer, roots: list[Node]) -> None:
        """Have a drafter propose, if that is worth its time."""
        drafter.propose(roots, self)

    @abstractmethod
    def estimate(self, nodes: Iterable[Node]) -> None:
        """Set the chances of nodes whose evidence is new."""

    @abstractmethod
    def start(self, backlogs: Mapping[Node, int]) -> list[Node]:
        """The roots for a draft model to expand, given the tokens that it must prefill for each."""

    @abstractmethod
    def frontier(self, newest: list[Node], free: bool) -> list[Node]:
        """Which of the newest nodes to expand. `free`: many cost no more than one."""

    @abstractmethod
    def forecast(self, parents: list[Node], free: bool) -> dict[Node, int]:
        """In place of `frontier`, where asking the device for the newest nodes would mean a wait.

        The children to expand, whatever their tokens, each with its rank among its siblings.
        """

    @abstractmethod
    def block_size(self, roots: list[Node], sizes: Sequence[int], spare_rows: int) -> int:
        """The rows of a block for each root, best of `sizes`, whose first is the most.

        All but `spare_rows` of them guess a token.
        """

    def is_worth_growing(self, node: Node) -> bool:
        """Whether to give it the children that a block has already guessed."""
        return True

    @abstractmethod
    def select(self, roots: list[Node]) -> list[Node]:
        """The nodes to verify, parents before their children."""

    def drafting(self, steps: Sequence[int]) -> AbstractContextManager[None]:
        """Around a draft model's steps up to a wait. By its end, `steps` has the rows of each."""
        return nullcontext()

    def verifying(self, rows: int, decode_only: bool) -> AbstractContextManager[None]:
        """Around the target's pass."""
        return nullcontext()

    def observe(self, parent: Node, token: int) -> None:  # noqa: B027
        """The target chose `token` after `parent`."""

    def learn(self, request: Request) -> None:  # noqa: B027
        """An answer has ended."""


class FixedShape(Policy):
    """EAGLE-2's tree: each level grows from its best `width` nodes, and the best of all stay."""

    def __init__(self, height: int, width: int, nodes: int) -> None:
        self.height, self.width, self._max_nodes = height, width, nodes - 1

    def estimate(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            node.chance = max(node.evidence.values())

    def start(self, backlogs: Mapping[Node, int]) -> list[Node]:
        return list(backlogs)

    def frontier(self, newest: list[Node], free: bool) -> list[Node]:
        count = self._max_nodes if free else self.width
        trees = groupby(newest, lambda node: node.request)
        return [node for _, level in trees for node in likeliest(level)[:count]]

    def forecast(self, parents: list[Node], free: bool) -> dict[Node, int]:
        if free or self.width == 1:
            return {parent.foreseen_child(1.0): 0 for parent in parents}
        chances = [*enumerate(_USUAL_CHANCES[: self.width])]
        ranks = {p.foreseen_child(chance): rank for p in parents for rank, chance in chances}
        return {node: ranks[node] for node in self.frontier([*ranks], free)}

    def block_size(self, roots: list[Node], sizes: Sequence[int], spare_rows: int) -> int:
        return min(max(self.height, 1) + spare_rows, sizes[0])

    def select(self, roots: list[Node]) -> list[Node]:
        return likeliest_of_trees(roots, self._max_nodes)
