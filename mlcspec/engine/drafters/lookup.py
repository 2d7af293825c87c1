"""Prompt lookup: where the last tokens have appeared before, guess what followed them then."""

from weakref import WeakKeyDictionary

from mlcspec.engine.policy import Policy
from mlcspec.engine.sequence import Request
from mlcspec.engine.tree import Node

_GRAMS = (8, 4, 2, 1)
_LONGEST_MATCH = 16  # longer ones are no surer
_LEAST_REACH = 0.03


class _Index:
    """Where each n-gram last ended. Every token is indexed once."""

    def __init__(self) -> None:
        self._follower: dict[tuple[int, ...], int] = {}
        self._indexed = 1

    def matches(self, tokens: list[int]) -> list[tuple[int, int]]:
        """(length, position after it) of earlier copies of the text's end, longest first."""
        for end in range(self._indexed, len(tokens)):
            for size in _GRAMS:
                if size <= end:
                    self._follower[tuple(tokens[end - size : end])] = end
        self._indexed = len(tokens)
        ends = {self._follower.get(tuple(tokens[-size:])) for size in _GRAMS}
        return sorted(((_match_length(tokens, end), end) for end in ends if end), reverse=True)


def _match_length(tokens: list[int], end: int) -> int:
    limit = min(end, _LONGEST_MATCH)
    return next((n for n in range(limit) if tokens[end - 1 - n] != tokens[-1 - n]), limit)


class Lookup:
    def __init__(self) -> None:
        self._indexes: WeakKeyDictionary[Request, _Index] = WeakKeyDictionary()

    def propose(self, roots: list[Node], policy: Policy) -> None:
        for root in roots:
            tokens = root.request.tokens
            if root.request not in self._indexes:
                self._indexes[root.request] = _Index()
            for length, start in self._indexes[root.request].matches(tokens)[: policy.width]:
                node, period = root, len(tokens) - start
                while node.can_grow and node.depth < policy.height and node.reach > _LEAST_REACH:
                    # A copy that runs into the present goes on repeating itself.
                    child = node.child(tokens[start + node.depth % period])
                    child.match = max(child.match, length + node.depth)
                    policy.judge([child])
                    node = child
