"""Requests' texts in the tokens of a draft that has another tokenizer, with KV slots of its own."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from mlcspec.engine.drafters.excerpts import ExcerptSizes
from mlcspec.engine.request import Request
from mlcspec.engine.slots import Slots
from mlcspec.runtime.rows import Namespace
from mlcspec.text.tokenizer.tokenizer import Tokenizer
from mlcspec.vision.tokens import ImageSpan

_UNSETTLED = 4  # last tokens, which the text after them may cause to be split otherwise


def spelling(tokenizer: Tokenizer, tokens: Sequence[int]) -> bytes:
    return b"".join(map(tokenizer.token_bytes, tokens))


def tokens_of(tokenizer: Tokenizer, text: bytes) -> list[int]:
    """Of a piece from the middle of a text, which may begin or end inside a character."""
    return tokenizer.guidance.tokenize_bytes(text, parse_special=True)


@dataclass(eq=False)
class RetokenizedText:
    """`slots[i]` is the slot of `tokens[i]`, and the first `computed` of them are filled."""

    tokens: list[int]
    namespace: Namespace
    cache_breakpoint: int = 0
    consumed: int = 0  # of the request's own tokens
    cut: int = 0  # where their latest part begins, if some after the start are left out
    slots: "array[int]" = field(default_factory=lambda: array("i"))
    computed: int = 0
    images: tuple[ImageSpan, ...] = ()


class RetokenizedTexts:
    def __init__(
        self, target: Tokenizer, draft: Tokenizer, slots: Slots, sizes: ExcerptSizes
    ) -> None:
        self._target, self._draft, self._slots, self._sizes = target, draft, slots, sizes
        for tokenizer in (target, draft):
            tokens_of(tokenizer, b"")  # builds its index now, and not in a request
        self._opening = draft.encode("")  # its BOS, if it uses one
        self._target_opening = target.encode("")  # which that stands for
        self._texts: dict[Request, RetokenizedText] = {}

    def __getitem__(self, request: Request) -> RetokenizedText:
        return self._texts[request]

    def update(self, request: Request) -> bool:
        """Whether the text now has all its slots. At least its last token is then pending."""
        # In whole steps, so that a conversation's next turn mostly finds its excerpt cached.
        sizes, length = self._sizes, len(request.without_images.tokens)
        cut = (length // sizes.recent - 1) * sizes.recent if sizes.is_long(length) else 0
        if request not in self._texts:
            self._texts[request] = self._begun(request, cut)
        elif cut > (text := self._texts[request]).cut and len(text.tokens) > 3 * sizes.recent:
            self._keep(text, 0)
            self._texts[request] = self._begun(request, cut)
        text, slots = self._texts[request], self._slots
        start = max(len(self._opening), len(text.tokens) - _UNSETTLED)
        old, new = text.tokens[start:], request.without_images.tokens[text.consumed :]
        redone = tokens_of(self._draft, spelling(self._draft, old) + spelling(self._target, new))
        same = next((n for n, token in enumerate(old) if redone[n : n + 1] != [token]), len(old))
        text.tokens[start:], text.consumed = redone, len(request.without_images.tokens)

        if not text.slots:
            text.slots = slots.match(text.tokens[:-1], text.namespace)
            text.computed = len(text.slots)
            slots.hold(text.slots)
        elif (valid := min(start + same, len(text.tokens) - 1)) < len(text.slots):
            self._keep(text, valid)
        missing = len(text.tokens) - len(text.slots)
        if not 0 < missing <= slots.available:
            self._keep(text, 0)
            # It may be split anew before it is next run, so the draft must not go on from it.
            self._texts[request] = replace(text, slots=array("i"))
            return False
        text.slots.extend(slots.take() for _ in range(missing))
        return True

    def drop_ended(self) -> None:
        """Of requests that have ended, been cancelled or been preempted."""
        for request in [request for request in self._texts if not request.slots]:
            text = self._texts.pop(request)
            self._slots.publish(text)
            self._keep(text, 0)

    def _begun(self, request: Request, cut: int) -> RetokenizedText:
        skipped = int(request.without_images.tokens[:1] == self._target_opening)
        start = request.without_images.tokens[skipped : min(self._sizes.start, cut)]
        tokens = self._opening + tokens_of(self._draft, spelling(self._target, start))
        return RetokenizedText(tokens, request.namespace, consumed=max(cut, skipped), cut=cut)

    def _keep(self, text: RetokenizedText, count: int) -> None:
        self._slots.release(text.slots[count:])
        del text.slots[count:]
        text.computed = min(text.computed, count)
