"""Prompt lookup: where the last tokens have appeared before, guess what followed them then."""

from weakref import WeakKeyDictionary

from mlcspec.engine.request import Request
from mlcspec.engine.speculation.policy import Policy
from mlcspec.engine.speculation.tree import Node

_GRAMS = (8, 4, 2, 1)
_LONGEST_MATCH = 16  # longer ones are no surer
_LEAST_REACH = 0.03
_SHORTEST_COPY = 4
_LONGEST_EDIT = 6
_RESUMING_BONUS = 2  # being in the right place is as good as this many more matching tokens


class _Index:
    """Where each n-gram last ended, and where copying has got to. A token is indexed once."""

    def __init__(self) -> None:
        self._follower: dict[tuple[int, ...], int] = {}
        self._indexed = 1
        self._copying: tuple[int, int] | None = None  # the latest copy's next position: from, to

    def matches(self, tokens: list[int]) -> list[tuple[int, int]]:
        """(length, position after it) of earlier copies of the text's end, longest first."""
        for end in range(self._indexed, len(tokens)):
            for size in _GRAMS:
                if size <= end:
                    self._follower[tuple(tokens[end - size : end])] = end
        self._indexed = len(tokens)
        ends = {self._follower.get(tuple(tokens[-size:])) for size in _GRAMS}
        lengths = {end: _match_length(tokens, end) for end in ends if end}
        if end_of_edit := self._end_of_edit(tokens):
            lengths[end_of_edit] = _match_length(tokens, end_of_edit) + _RESUMING_BONUS
        found = sorted(((length, end) for end, length in lengths.items()), reverse=True)
        if found and found[0][0] >= _SHORTEST_COPY:
            self._copying = found[0][1], len(tokens)
        return found

    def _end_of_edit(self, tokens: list[int]) -> int | None:
        """A copy that has just broken off tends to resume near by: after a replaced word, say."""
        if not self._copying:
            return None
        source, copy = self._copying
        while copy < len(tokens) and tokens[source] == tokens[copy]:
            source, copy = source + 1, copy + 1
        self._copying, written = (source, copy), len(tokens) - copy
        if not 0 < written <= _LONGEST_EDIT:
            return None
        near = range(source, min(source + _LONGEST_EDIT + 1, len(tokens)))
        return max(near, key=lambda end: (_match_length(tokens, end), -abs(end - source - written)))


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
