"""Take a reply in Harmony apart. Each message's header says what its body is."""

import re

from mlcspec.text.calls.values import Cursor
from mlcspec.text.harmony import CALL, CHANNEL, END, FUNCTIONS, MESSAGE, RETURN, START, Header
from mlcspec.text.replies.base import ReplyParser, State
from mlcspec.text.replies.marked_stream import spelled
from mlcspec.text.replies.parts import Part, Reasoning, Text
from mlcspec.text.thoughts import THINK

_FINAL_CHANNEL = re.compile(rf"\A.*{re.escape(CHANNEL)}\s*final\s*", re.DOTALL)


class HarmonyParser(ReplyParser):
    """`analysis` is reasoning, a message with a recipient is a call, and any other is text."""

    def _start(self) -> State:
        self._message = self._stream.flagged(MESSAGE)
        self._ends = [*map(self._stream.flagged, (END, CALL, RETURN, START))]
        self._may_lack_header, self._gap = True, ""
        self._readable, self._in_tags = "", False
        if self._form.starts_in_thought:
            return self._in_thought
        return self._in_text if self._form.starts_in_answer else self._in_header

    @property
    def is_thinking(self) -> bool:
        return self._state == self._in_thought

    def take_text(self) -> str:
        """Without its special tokens a header would run into the body, so tags stand for them."""
        text, self._readable = self._readable, ""
        return text if self._stream.skips_special_tokens else super().take_text()

    def _take_parts(self) -> list[Part]:
        parts = super()._take_parts()
        for part in parts:
            if isinstance(part, Reasoning) != self._in_tags:
                self._in_tags = not self._in_tags
                self._readable += THINK.opening if self._in_tags else THINK.closing
            self._readable += part.text if isinstance(part, Text | Reasoning) else ""
        return parts

    def _in_header(self) -> bool:
        header, mark, rest = self._split([self._message, *self._ends])
        if mark == self._message:
            return self._open(Header.read(spelled(header)), rest)
        if mark:
            return self._next_message(rest)  # a header with no body is dropped
        if self._may_lack_header and not "to=".startswith(text := spelled(header).lstrip()):
            self._may_lack_header = False
            if not text.startswith((CHANNEL, "to=")):
                return self._go(self._in_text, header)
        if self._ended and not self._cut and (final := _FINAL_CHANNEL.match(header)):
            return self._go(self._in_text, header[final.end() :])  # it lacks only the last mark
        return False

    def _open(self, header: Header, body: str) -> bool:
        if header.recipient:
            tools = self._form.tools if self._form.can_call else None
            name = header.recipient
            if tools and (name.startswith(FUNCTIONS) or name in tools.by_name):
                return self._go(self._in_call, self._pending)
            return self._go(self._in_other_call, body)
        if header.channel == "analysis":
            self._writer.open_thought()
            return self._go(self._in_thought, body)
        self._gap = "\n\n" * bool(self._writer.answer)
        return self._go(self._in_text, body)

    def _in_thought(self) -> bool:
        self.reasoning_tokens = self._tokens
        text, mark, rest = self._split(self._ends)
        self._reason(text)
        return self._after(mark, rest)

    def _in_text(self) -> bool:
        text, mark, rest = self._split(self._ends)
        if text:
            self._say(self._gap + text)
            self._gap = ""
        return self._after(mark, rest)

    def _in_call(self) -> bool:
        """The pending text starts with the header. A malformed call's arguments become text."""
        assert self._form.calls and self._form.tools
        text, mark, rest = self._split(self._ends)
        if not (mark or self._ended):
            return False
        if self._cut and not mark:
            self._writer.blank, self.cut_call = "", spelled(text).removeprefix("assistant")
            return self._after(mark, rest)
        try:
            calls = [*self._form.calls.read(Cursor(spelled(text)), self._form.tools.by_name)]
        except (ValueError, RecursionError):
            self._say(text.partition(self._message)[2])
        else:
            self._writer.call(calls)
        return self._next_message(rest)

    def _in_other_call(self) -> bool:
        """Of a tool that the model met in training, such as its browser. Nobody can run it."""
        return self._after(*self._split(self._ends)[1:])

    def _after(self, mark: str, rest: str) -> bool:
        """All before the mark has been consumed."""
        self._pending, self._searched = "", 0
        return bool(mark) and self._next_message(rest)

    def _next_message(self, pending: str) -> bool:
        self._may_lack_header = False
        return self._go(self._in_header, pending)

    def _split(self, marks: list[str]) -> tuple[str, str, str]:
        """The pending text, around the first of the marks. Each is a token, so it comes whole."""
        text = self._pending
        found = [(at, mark) for mark in marks if (at := text.find(mark, self._searched)) >= 0]
        at, mark = min(found, default=(len(text), ""))
        self._searched = at
        return text[:at], mark, text[at + len(mark) :]
