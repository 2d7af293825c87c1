"""Take a reply apart into reasoning, text and calls, as its tokens arrive."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

from mlcspec.text.grammars.grammar import Grammar
from mlcspec.text.replies.form import ReplyForm
from mlcspec.text.replies.marked_stream import MarkedStream
from mlcspec.text.replies.parts import Part, PartWriter
from mlcspec.text.tokenizer.stop_strings import StopStrings

State = Callable[[], bool]


class ReplyParser(ABC):
    """It reads one token at a time, so the parts do not depend on how tokens are grouped.

    A call waits until it is whole: a client cannot be asked to give one back. Each state is a
    method that consumes some of `_pending`, and returns whether another should look at the rest.

    Stop strings apply to the answer's text, after `min_tokens`. One that spells a marker also
    stops at that token, wherever it stands.
    """

    def __init__(
        self,
        form: ReplyForm,
        stop: Sequence[str] = (),
        skip_special_tokens: bool = True,
        min_tokens: int = 0,
        grammar: Grammar | None = None,
    ) -> None:
        """`grammar` is the reply's, at its start."""
        self._form, self._min_tokens, self._grammar = form, min_tokens, grammar
        self._stream = MarkedStream(form, skip_special_tokens)
        self._stop_tokens = form.marker_ids(stop)
        self._writer = PartWriter(form.tools if form.can_call else None, StopStrings(stop))
        self._pending = self._untaken = ""
        self._searched = 0  # of a pending call: no end lies before this
        self._tokens = self.reasoning_tokens = 0
        self._ended = self._cut = False
        self.cut_call: str | None = None  # as far as it was written
        self._state = self._start()

    @abstractmethod
    def _start(self) -> State:
        """Sets up its own fields, and gives the state in which the prompt leaves the reply."""

    @property
    def stop_string(self) -> str | None:
        return self._writer.stops.found

    @property
    @abstractmethod
    def is_thinking(self) -> bool: ...

    def push(self, token_ids: Iterable[int]) -> list[Part]:
        stops = self._writer.stops
        for token in token_ids:
            if stops.found:
                break
            self._tokens += 1
            stops.is_active = self._tokens > self._min_tokens
            if stops.is_active and token in self._stop_tokens:
                self._end(cut=False)
                stops.found = stops.found or self._stop_tokens[token]
            else:
                self._read(self._stream.push(token))
        return self._take_parts()

    def finish(self, cut: bool) -> list[Part]:
        """`cut`: a limit ended the reply, not the model."""
        self._end(cut)
        return self._take_parts()

    def take_text(self) -> str:
        """The new text of the whole reply, markers and all, that no stop string can cut off."""
        unsure = len(self._writer.stops.withheld) + len(self._stream.shown(self._pending))
        sure = max(len(self._untaken) - unsure, 0)
        text, self._untaken = self._untaken[:sure], self._untaken[sure:]
        return text

    def _take_parts(self) -> list[Part]:
        return self._writer.take()

    def _end(self, cut: bool) -> None:
        if not self._ended:
            self._ended, self._cut = True, cut
            self._read(self._stream.finish())
            self._writer.end()

    def _read(self, text: str) -> None:
        self._pending += text
        self._untaken += self._stream.shown(text)
        while not self.stop_string and self._state():
            pass

    def _go(self, state: State, pending: str) -> bool:
        self._state, self._pending, self._searched = state, pending, 0
        return True

    def _reason(self, text: str) -> None:
        self._writer.reason(self._stream.shown(text, keep_marks=True))

    def _say(self, text: str) -> None:
        self._writer.say(self._stream.shown(text))
