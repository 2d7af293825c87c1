"""How often guesses turn out right, learned from what the target chooses."""

import bisect
import logging
import math
from collections import defaultdict
from collections.abc import Hashable

from mlcspec.engine.speculation.tree import Node

logger = logging.getLogger("mlcspec")

_CONFIDENCE_STEPS = (0.03, 0.08, 0.16, 0.3, 0.45, 0.6, 0.75, 0.9)
_MATCH_STEPS = (1, 2, 3, 4, 6, 9, 16)
_PRIOR_WEIGHT = 2.0  # in accepted guesses
_MEMORY = 0.99
_CERTAIN = 0.995


class Acceptance:
    """Guesses with like evidence form a class, whose stated chances are scaled to its record."""

    def __init__(self, depths: int) -> None:
        """`depths`: a head's guesses get worse with depth, so tell this many apart."""
        self._depths = depths
        self._records: defaultdict[Hashable, list[float]] = defaultdict(lambda: [0.0, 0.0])

    def chance(self, node: Node) -> float:
        kind, stated = self._classify(node)
        accepted, promised = self._records[kind]
        return min(stated * (accepted + _PRIOR_WEIGHT) / (promised + _PRIOR_WEIGHT), _CERTAIN)

    def observe(self, parent: Node, token: int) -> None:
        """The target chose `token` after `parent`. That judges every child, verified or not."""
        for node in parent.children.values():
            kind, stated = self._classify(node)
            record = self._records[kind]
            record[0] = _MEMORY * record[0] + (node.token == token)
            record[1] = _MEMORY * record[1] + stated

    def _classify(self, node: Node) -> tuple[Hashable, float]:
        assert node.parent
        if not node.parent.expanded:
            return bisect.bisect_right(_MATCH_STEPS, node.match), match_chance(node.match)
        level = bisect.bisect_right(_CONFIDENCE_STEPS, node.confidence)
        if not node.match:
            return (
                level,
                min(node.depth, self._depths),
                node.request.sampling.greedy,
            ), node.confidence
        either = 1 - (1 - node.confidence) * (1 - match_chance(node.match) / 2)
        return (level // 2, bisect.bisect_right(_MATCH_STEPS, node.match) // 2), either


def match_chance(length: int) -> float:
    """A first guess at how often a repeat of this length goes on for another token."""
    return 1 - 5 / (math.pow(length, 1.5) + 5)


class DraftWatch:
    """Warns, once, of a draft model that is hardly ever right."""

    def __init__(self) -> None:
        self._tries = self._hits = 0
        self._warned = False

    def observe(self, parent: Node, token: int) -> None:
        if self._warned or not parent.expanded:
            return
        self._tries += 1
        self._hits += token in parent.children and parent.children[token].confidence > 0
        if self._hits < (self._tries - 20) / 16:
            self._warned = True
            logger.warning(
                f"The draft guessed only {self._hits} of {self._tries} tokens. Answers are "
                "unaffected, but check that it was made for this model, with `mlcspec bench`."
            )
