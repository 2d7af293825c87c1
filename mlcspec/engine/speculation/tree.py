"""A request's tree of draft tokens. Its root is the last committed token."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from mlcspec.artifact.library import NO_TOKEN
from mlcspec.engine.request import Request
from mlcspec.engine.types import DraftSource
from mlcspec.runtime.draws import Draw

Source = Literal["draft", "copy", "prediction", "ngrams"]


@dataclass(eq=False, slots=True)
class Node:
    request: Request
    token: int
    parent: "Node | None" = None
    depth: int = 0
    children: dict[int, "Node"] = field(default_factory=dict)
    # Its chance given its parent, according to each source that proposed it.
    evidence: dict[Source, float] = field(default_factory=dict)
    expanded: bool = False  # a draft model has proposed its children

    chance: float = 1.0  # that the target takes it, having taken its parent
    slot: int | None = None  # the root's is the request's own

    @property
    def path_prob(self) -> float:
        """The chance that it is accepted. Never above its parent's."""
        return self.chance * self.parent.path_prob if self.parent else 1.0

    @property
    def confidence(self) -> float:
        """A draft model's."""
        return self.evidence.get("draft", 0.0)

    @property
    def source(self) -> DraftSource:
        """Where both proposed it, the draft model has the credit."""
        return "draft" if self.confidence else "lookup"

    def child(self, token: int) -> "Node":
        if token not in self.children:
            self.children[token] = Node(self.request, token, self, self.depth + 1)
        return self.children[token]

    def path(self) -> list["Node"]:
        """From below the root down to this node."""
        return [*self.parent.path(), self] if self.parent else []

    def branch(self) -> list[int]:
        """The slots from below the root down to this node."""
        node, slots = self, []
        while node.parent:
            assert node.slot is not None
            slots.append(node.slot)
            node = node.parent
        return slots[::-1]

    def descendants(self) -> Iterator["Node"]:
        """Level by level, so parents come first."""
        queue = list(self.children.values())
        for node in queue:
            queue.extend(node.children.values())
            yield node

    def guesses(self) -> list[int]:
        """The tokens from below the root down to this node."""
        return [*self.parent.guesses(), self.token] if self.parent else []

    def draw(self, count: int = 1) -> Draw:
        """That of the token after it."""
        sampler = self.request.sampler
        return sampler.draw(self.guesses() if sampler.reads_text else range(self.depth), count)

    def is_allowed(self) -> bool:
        """By its request's grammar."""
        masks = self.request.sampler.masks
        return not masks.applies or masks.allows(self.guesses())

    def foreseen_child(self, chance: float) -> "Node":
        """One whose token is not known yet. It is no part of the tree."""
        return Node(self.request, NO_TOKEN, self, self.depth + 1, chance=chance)

    @property
    def can_grow(self) -> bool:
        """The target adds a token of its own to every path, and that must be within the limit."""
        return self.depth + 1 < self.request.remaining


def root_of(request: Request) -> Node:
    return Node(request, request.tokens[-1])


def likeliest(nodes: Iterator[Node] | list[Node]) -> list[Node]:
    """Best first. The sort is stable, so any prefix of a tree's descendants is a tree."""
    return sorted(nodes, key=lambda node: -node.path_prob)


def likeliest_of_trees(roots: list[Node], most_each: int) -> list[Node]:
    return likeliest([n for root in roots for n in likeliest(root.descendants())[:most_each]])
