"""Take apart a reply whose reasoning and calls stand between tags, as most models' do."""

import re
from collections.abc import Iterable

from mlcspec.text.replies.base import ReplyParser, State
from mlcspec.text.replies.call_reader import CallReader
from mlcspec.text.replies.marked_stream import spelled
from mlcspec.text.tools import Call

# The end of the text before a call. A tag inside a sentence or after a quotation mark is quoted.
_BEFORE_CALL = re.compile(r"""(?:\A|\n|[.!?] |[^\s`'"“‘(>])\Z""")  # noqa: RUF001


class TagParser(ReplyParser):
    """Text waits only while it may become a marker."""

    def _start(self) -> State:
        form = self._form
        self._calls = CallReader(form, self._stream, self._grammar) if form.can_call else None
        self._answer_end = ""
        if form.starts_in_thought:
            return self._in_thought
        return self._before_answer if form.starts_in_answer else self._before_thought

    @property
    def is_thinking(self) -> bool:
        return self._state == self._in_thought

    def _may_become(self, text: str, marks: Iterable[str]) -> bool:
        return not self._ended and any(mark.startswith(text) for mark in marks)

    def _before_thought(self) -> bool:
        """Also after a thought or a call: a model may open another, or repeat the closer."""
        if not (thought := self._form.thought):
            return self._go(self._before_answer, self._pending)
        opener, closer = map(self._stream.flagged, (thought.opener, thought.closer))
        text, label = self._pending.lstrip(), thought.label[:-1]
        if text.startswith(closer):
            return self._go(self._after_thought, text.removeprefix(closer))
        if self._may_become(text, [opener + label, closer]) and (text != opener or label):
            return False
        if not text.startswith(opener):
            return self._go(self._before_answer, self._pending)
        self._writer.open_thought()
        return self._go(self._in_thought, text.removeprefix(opener).removeprefix(label))

    def _in_thought(self) -> bool:
        """A call counts here only if the turn ends with it, so the text after an opener waits."""
        assert self._form.thought
        self.reasoning_tokens = self._tokens
        calls, closer = self._calls, self._stream.flagged(self._form.thought.closer)
        before, closed, rest = self._pending.partition(closer)
        if closed:
            self._reason(before)
            return self._go(self._after_thought, rest)
        while True:
            self._reason(self._take_until([closer, calls.opener] if calls else [closer]))
            if not (calls and self._pending.startswith(calls.opener)):
                return False
            if calls.may_be_call(self._pending):
                if not self._ended:
                    return False
                if self._end_with_calls():
                    return True
            self._reason(calls.opener)
            self._pending = self._pending.removeprefix(calls.opener)

    def _after_thought(self) -> bool:
        assert self._form.thought
        text = self._pending.lstrip("\n")
        start, end = self._form.thought.answer_tags or ("", "")
        if start and text.lstrip().startswith(start):
            self._answer_end = end
            return self._go(self._before_answer, text.lstrip().removeprefix(start))
        if self._may_become(text.lstrip() if start else text, [start]):
            return False
        return self._go(self._before_thought, text)

    def _before_answer(self) -> bool:
        """Whitespace that leads up to a call is no part of the answer, so it stops nothing."""
        if calls := self._calls:
            text, squashed = self._pending.lstrip(), _squashed(self._pending)
            openers = tuple(filter(None, [*calls.openers, calls.spelled_opener]))
            bare_starts = tuple(map(_squashed, calls.bare_starts))
            is_bare = squashed.startswith(bare_starts)
            if is_bare or text.startswith(openers):
                self._writer.blank += self._pending.removesuffix(text)
                return self._go(self._in_call if is_bare else self._in_text, text)
            if self._may_become(text, openers) or self._may_become(squashed, bare_starts):
                return False
        return self._go(self._in_text, self._pending)

    def _in_text(self) -> bool:
        states = dict.fromkeys(self._calls.openers if self._calls else (), self._in_call)
        if self._calls and self._calls.spelled_opener:
            states[self._calls.spelled_opener] = self._in_spelled_call
        if self._stream.special_thought_opener:
            states[self._stream.special_thought_opener] = self._before_thought
        self._say(self._take_until([*states, *filter(None, [self._answer_end])]))
        if self._answer_end and self._pending.startswith(self._answer_end):
            return self._go(self._in_text, self._pending.removeprefix(self._answer_end))
        begun = [state for mark, state in states.items() if self._pending.startswith(mark)]
        return bool(begun) and self._go(begun[0], self._pending)

    def _in_call(self) -> bool:
        """The pending text starts with the opener's token, or with a bare body."""
        assert self._calls
        text, opener, closer = self._pending, self._calls.opener, self._calls.closer
        if not self._calls.may_be_call(text):
            return self._go_on_after(opener)
        if block := self._block():
            self._writer.call(block[0])
            return self._go(self._before_thought, block[1])
        if not self._ended:
            return False
        if self._cut:
            # Without a closer to wait for, the calls before the last are whole.
            self._writer.call([] if closer else self._calls.body(text)[0])
            self._writer.blank, self.cut_call = "", spelled(text)
            return self._go(self._in_text, "")
        if self._calls.bare_starts and not text.startswith(opener):
            return self._go(self._in_text, text)
        malformed, closer, _ = text.partition(closer) if closer else (text, "", "")
        return self._go_on_after(malformed + closer)

    def _in_spelled_call(self) -> bool:
        """An opener in plain tokens is quoted, unless it stands like a call and ends the turn."""
        assert self._calls
        opener, said = self._calls.spelled_opener, self._writer.answer
        if not self._searched and (said.count("```") % 2 or not _BEFORE_CALL.search(said[-2:])):
            return self._go_on_after(opener)
        if self._ended:
            return self._end_with_calls() or self._go_on_after(opener)
        block = self._block()
        rest = spelled(block[1]).lstrip()[: len(opener)] if block else ""
        if self._calls.may_be_call(self._pending) and opener.startswith(rest):
            return False
        return self._go_on_after(opener)

    def _block(self) -> tuple[list[Call], str] | None:
        assert self._calls
        calls, text = self._calls, self._pending
        block = calls.block(text, self._ended and not (self._cut and calls.closer), self._searched)
        if not block:
            self._searched = max(len(text) - len(calls.opener) - len(calls.closer), 0)
        return block

    def _end_with_calls(self) -> bool:
        """If the turn has ended, and all that is pending is calls."""
        assert self._calls
        calls = [] if self._cut else self._calls.only_calls(self._pending)
        if calls:
            self._writer.call(calls)
        return bool(calls) and self._go(self._in_text, "")

    def _go_on_after(self, text: str) -> bool:
        """The start of the pending text has turned out to be no call."""
        self._say(text)
        return self._go(self._in_text, self._pending.removeprefix(text))

    def _take_until(self, marks: list[str]) -> str:
        """Removes the pending text up to the first of the marks, or to what may yet become one."""
        text = self._pending
        end = min((at for mark in marks if (at := text.find(mark)) >= 0), default=len(text))
        if end == len(text) and marks:
            starts = range(max(end - max(map(len, marks)), 0), end)
            end = next((at for at in starts if self._may_become(text[at:], marks)), end)
        self._pending = text[end:]
        return text[:end]


def _squashed(text: str) -> str:
    return "".join(text.split())
