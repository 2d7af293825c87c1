"""The pieces of a reply's grammar, in Harmony. The prompt ends in a header, or in a message."""

from mlcspec.text.calls.harmony import content_type_rule
from mlcspec.text.grammars.lark import Lark, text
from mlcspec.text.harmony import CHANNEL, END, MARKS, MESSAGE, START
from mlcspec.text.replies.form import ReplyForm


def thought(form: ReplyForm, lark: Lark) -> str:
    if form.starts_in_thought:
        return _rest_of_message(lark)
    return f"({_opening(lark, 'analysis')} {_rest_of_message(lark)})?" if form.may_think else ""


def answer(form: ReplyForm, lark: Lark, body: str | None = None) -> str:
    """The final message. With no `body`, it is any text."""
    body = body or _words(lark)
    return body if form.starts_in_answer else f"{_opening(lark, 'final', typed=True)} {body}"


def call(form: ReplyForm, lark: Lark, rule: str, may_speak: bool) -> str:
    """`may_speak`: a message for the user may come first."""
    if form.starts_in_answer:
        return f"{_rest_of_message(lark) if may_speak else _next_message(lark)} {rule}"
    return f"({_opening(lark, 'commentary')} {_rest_of_message(lark)})? " * may_speak + rule


def _opening(lark: Lark, channel: str, typed: bool = False) -> str:
    content_type = content_type_rule(lark) * typed
    return f"{lark.mark(CHANNEL)} {text(channel)} {content_type} {lark.mark(MESSAGE)}"


def _words(lark: Lark) -> str:
    return lark.without(*MARKS)


def _next_message(lark: Lark) -> str:
    return f'{lark.mark(END)} {lark.mark(START)} "assistant"'


def _rest_of_message(lark: Lark) -> str:
    return f"{_words(lark)} {_next_message(lark)}"
