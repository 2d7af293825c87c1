"""The one interface of drafters, and what all draft models share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from mlcspec.artifact.library import NO_TOKEN
from mlcspec.engine.drafters.shortlist import Shortlist
from mlcspec.engine.request import Request
from mlcspec.engine.slots import Slots
from mlcspec.engine.speculation.policy import Policy
from mlcspec.engine.speculation.tree import Node
from mlcspec.engine.without_images import Drafted
from mlcspec.runtime.draws import Candidates
from mlcspec.runtime.model import Model
from mlcspec.spec.vision import Vision


class Drafter(ABC):
    @abstractmethod
    def propose(self, roots: list[Node], policy: Policy) -> None:
        """Grow draft trees under the roots. A request's tokens and slots show what was kept."""

    def learn(self, request: Request) -> None:  # noqa: B027
        """An answer has ended. One that did not ask for speculation is never shown."""

    def forget(self) -> None:  # noqa: B027
        """Drop all that is kept of earlier requests' text."""


class ModelDrafter(Drafter):
    """One that runs a draft model."""

    model_type: ClassVar[type[Model]] = Model
    skipped = 0  # leading tokens that the model has no row for
    shortlists = True  # under the budget, it scores only likely tokens
    step_rows = 1  # that one request usually takes
    vision: Vision | None = None  # its target's, if it takes pictures as that does

    def __init__(self, model: Model, target: Model, slots: Slots, shortlist: Shortlist) -> None:
        self.model, self.target, self.slots, self.shortlist = model, target, slots, shortlist
        self.max_rows, self.hybrid = min(model.max_rows, target.max_rows), model.caches.hybrid

    @abstractmethod
    def time_step(self, count: int = 1) -> float:
        """The seconds of a step on `count` rows. No request may hold the first slots."""

    def text_of(self, request: Request) -> Drafted:
        """What it reads. A head sees pictures through the target's states."""
        return request

    def can_draft(self, request: Request) -> bool:
        return True

    def forget(self) -> None:
        self.hybrid.forget()

    def grow(
        self, frontier: list[Node], candidates: list[Candidates], policy: Policy
    ) -> Iterator[Node]:
        """Add the candidates to the trees. Yields the nodes that the next step could expand."""
        for parent, own in zip(frontier, candidates, strict=True):
            parent.expanded = True
            for token, chance in usable(*own):
                child = parent.child(token)
                child.evidence["draft"] = chance
                yield child
            policy.estimate(parent.children.values())

    def pending(self, request: Request) -> range:
        """The positions that the model has yet to prefill. The last is always the root's."""
        text = self.text_of(request)
        if self.model.spec.method.kv != "own":
            return range(len(text.tokens))[-1:]
        slots, has_kv = text.slots, self.slots.draft_has_kv
        known = max(text.drafted, self.skipped)
        while known < len(slots) - 1 and has_kv[slots[known]]:
            known += 1
        text.drafted, filled = known, slots[:known]
        return range(self.hybrid.resumable(text, filled), len(text.tokens))


def usable(tokens: list[int], logprobs: list[float]) -> Iterator[tuple[int, float]]:
    """One node's candidates, with their probabilities."""
    for token, logprob in zip(tokens, logprobs, strict=True):
        if token != NO_TOKEN and logprob <= 1:  # NaN fails this too
            yield token, min(math.exp(logprob), 1.0)
