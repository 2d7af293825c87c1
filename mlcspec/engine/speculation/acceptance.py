"""How often draft tokens are accepted, learned from what the target chooses."""

import bisect
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from mlcspec.engine.request import Request
from mlcspec.engine.speculation.tree import Node
from mlcspec.log import logger

_STEPS = (0.03, 0.08, 0.16, 0.3, 0.45, 0.6, 0.75, 0.9)
_FAINT = 0.2  # text that says less than this adds nothing to what a draft model says
_PRIOR_WEIGHT = 2.0  # in accepted tokens
_CLASS_MEMORY, _REQUEST_MEMORY = 0.99, 0.96
_CERTAIN = 0.995
_HIT_RATE_MEMORY = 0.95
_USUAL_WEIGHT = 10  # in draft tokens: what other requests say of a new one
_USUAL_RATE = 0.35


@dataclass(slots=True)
class _Tally:
    accepted: float = 0.0
    promised: float = 0.0
    ratio: float = 1.0

    def add(self, accepted: bool, promised: float, memory: float) -> None:
        self.accepted = memory * self.accepted + accepted
        self.promised = memory * self.promised + promised
        self.ratio = (self.accepted + _PRIOR_WEIGHT) / (self.promised + _PRIOR_WEIGHT)


class Acceptance:
    """Nodes with like evidence form a class. Their stated chances are scaled to its history.

    Then their odds are scaled to the request's own history, since some texts defy every draft.
    """

    def __init__(self, depths: int) -> None:
        """`depths`: a head's drafts get worse with depth, so tell this many apart."""
        self._depths = depths
        self._classes: defaultdict[Hashable, _Tally] = defaultdict(_Tally)
        self._requests: WeakKeyDictionary[Request, _Tally] = WeakKeyDictionary()

    def chance(self, node: Node) -> float:
        chance, own = self._usual_chance(*self._classify(node)), self._requests.get(node.request)
        scale = own.ratio if own else 1.0
        return chance * scale / (1 + chance * (scale - 1))

    def observe(self, parent: Node, token: int) -> None:
        """The target chose `token` after `parent`. That judges every child, verified or not."""
        promised = 0.0
        for node in parent.children.values():
            kind, stated = self._classify(node)
            promised += self._usual_chance(kind, stated)
            self._classes[kind].add(node.token == token, stated, _CLASS_MEMORY)
        own = self._requests.setdefault(parent.request, _Tally())
        own.add(token in parent.children, min(promised, 1), _REQUEST_MEMORY)

    def _usual_chance(self, kind: Hashable, stated: float) -> float:
        return min(stated * self._classes[kind].ratio, _CERTAIN)

    def _classify(self, node: Node) -> tuple[Hashable, float]:
        assert node.parent
        seen = {source: chance for source, chance in node.evidence.items() if source != "draft"}
        text, confidence = max(seen.values(), default=0.0), node.confidence
        if not node.parent.expanded:
            return tuple((source, _level(chance)) for source, chance in seen.items()), text
        if not confidence:  # a draft model passed it over
            return _level(text) // 2, text / 3
        if text < _FAINT:
            depth = min(node.depth, self._depths)
            return (_level(confidence), depth, node.request.sampling.greedy), confidence
        either = 1 - (1 - confidence) * (1 - text / 2)
        return (_level(confidence) // 2, _level(text) // 2), either


def _level(chance: float) -> int:
    return bisect.bisect_right(_STEPS, chance)


class HitRates:
    """How often a draft model's best token is right. That varies from one text to the next."""

    def __init__(self) -> None:
        self._usual, self._experience = 0.6, 2.0  # a mere guess, which counts as so many tries
        self._own: WeakKeyDictionary[Request, tuple[float, float]] = WeakKeyDictionary()

    def of(self, request: Request, usual_weight: float = _USUAL_WEIGHT) -> float:
        right, tries = self._own.get(request, (0, 0))
        usual_weight *= 1 - tries * (1 - _HIT_RATE_MEMORY)  # it fades like the oldest try
        return (right + usual_weight * self._usual) / (tries + usual_weight)

    def observe(self, parent: Node, token: int) -> None:
        if parent.expanded:
            best = max(parent.children.values(), key=lambda node: node.confidence, default=None)
            is_right = best is not None and best.confidence > 0 and best.token == token
            right, tries = self._own.get(parent.request, (0, 0))
            right, tries = _HIT_RATE_MEMORY * right, _HIT_RATE_MEMORY * tries
            self._own[parent.request] = right + is_right, tries + 1

    def learn(self, request: Request) -> None:
        # Nearly at face value: a poor draft is paused before it has had many tries.
        _, tries = self._own.get(request, (0, 0))
        self._experience += tries
        rate = max(_USUAL_RATE, tries / self._experience)
        self._usual += rate * (self.of(request, usual_weight=2) - self._usual)


class AcceptanceWarning:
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
                f"The draft predicted only {self._hits} of {self._tries} tokens. Answers are "
                "unaffected, but check that it was made for this model, with `mlcspec bench`."
            )
