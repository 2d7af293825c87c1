"""Text from tokens, in which a marker's token can be told from text that only spells it."""

import re

from mlcspec.text import harmony
from mlcspec.text.replies.form import ReplyForm
from mlcspec.text.tokenizer.detokenizer import TextStream

# Halves of surrogate pairs, which no decoded text holds.
_MARK = "\ud800"  # before the spelling of a marker's token
_UNSHOWN = "\ud801"  # around the spelling of another special token that is being skipped
_UNSHOWN_TOKEN = re.compile(f"{_UNSHOWN}[^{_UNSHOWN}]*{_UNSHOWN}")


class MarkedStream:
    def __init__(self, form: ReplyForm, skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer = form.tokenizer
        self.skips_special_tokens = skip_special_tokens
        begun, thought = form.continued_ids, form.thought
        self._stream = TextStream(tokenizer, begun, (), bool(begun), skip_special_tokens)
        marks = [thought.opener, thought.closer] if thought else []
        marks += form.calls.marks if form.calls and form.can_call else ()
        marks += harmony.MARKS if form.is_harmony else ()
        self._marks = {tokenizer.added[mark]: mark for mark in marks if mark in tokenizer.added}
        # A special token shows no text, so a reply cannot be quoting it.
        special = [mark for token, mark in self._marks.items() if not tokenizer.text_bytes(token)]
        is_special = thought and thought.opener in special
        self.special_thought_opener = self.flagged(marks[0]) if is_special else ""

    def flagged(self, mark: str) -> str:
        """How a mark appears in this stream."""
        return _MARK + mark if mark in self._marks.values() else mark

    def push(self, token: int) -> str:
        if mark := self._marks.get(token):
            return self._stream.end_character() + _MARK + (self._stream.push(token) or mark)
        if self._is_skipped(token):
            return _UNSHOWN + self._tokenizer.token_bytes(token).decode() + _UNSHOWN
        return self._stream.push(token)

    def finish(self) -> str:
        return self._stream.finish()

    def shown(self, text: str, keep_marks: bool = False) -> str:
        """As a reader should see it."""
        if _MARK not in text and _UNSHOWN not in text:
            return text
        for token, mark in self._marks.items():
            if not keep_marks and self._is_skipped(token):
                text = text.replace(_MARK + mark, "")
        return _UNSHOWN_TOKEN.sub("", text).replace(_MARK, "")

    def _is_skipped(self, token: int) -> bool:
        return self.skips_special_tokens and not self._tokenizer.text_bytes(token)


def after(text: str, count: int) -> str:
    """What follows the first `count` characters of `spelled(text)`, with its flags."""
    for flag in re.finditer(f"[{_MARK}{_UNSHOWN}]", text):
        count += flag.start() < count
    return text[count:]


def spelled(text: str) -> str:
    """With every token spelled out."""
    return text.replace(_MARK, "").replace(_UNSHOWN, "")
