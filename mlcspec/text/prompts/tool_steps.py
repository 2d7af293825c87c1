"""Calls and their results: paired, ordered, and in the shape that a template prints."""

import re
import secrets
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from mlcspec.text.calls import LLAMA
from mlcspec.text.calls.values import dumps
from mlcspec.text.prompts.capabilities import Capabilities
from mlcspec.text.prompts.messages import Message, joined, says

_NO_RESULT = "[no result was given]"
# A model whose template has no form for results may call again, marks or not. Saying only that this
# is the call's result makes it echo the call.
_AFTER_RESULTS = "Answer the user with this, unless you need another tool."


@dataclass
class _Step:
    message: Message
    results: list[Message | None]  # one for each of its calls


def with_steps_fitted(
    messages: list[Message], capabilities: Capabilities, opens_answer: bool
) -> Iterator[Message]:
    """Results follow their calls, in the calls' order. What stood between comes after."""
    steps = _paired(messages)
    for step in steps:
        if step.results:
            goes_on = opens_answer or step is not steps[-1]
            needs_all = goes_on and not capabilities.takes_unanswered_calls
            yield from _fitted(step.message, _results(step, needs_all), capabilities)
        elif step.message["role"] != "tool":
            yield step.message
        elif capabilities.marks_results and capabilities.takes_result_without_call:
            yield _with_short_id(step.message, "tool_call_id", capabilities)
        else:
            yield _as_user([step.message], capabilities)


def _paired(messages: list[Message]) -> list[_Step]:
    """A result names its call by id, or else by tool. Some clients reuse ids in every turn."""
    steps: list[_Step] = []
    waiting: dict[str, deque[tuple[_Step, int]]] = defaultdict(deque)
    latest: _Step | None = None  # the last message of the assistant's
    unmatched: list[tuple[_Step | None, _Step]] = []
    for message in messages:
        step = _Step(message, [None] * len(message.get("tool_calls", ())))
        if message["role"] == "tool":
            if queue := waiting.get(str(message.get("tool_call_id") or message.get("name"))):
                calling, index = queue.popleft()
                calling.results[index] = message
                continue
            unmatched.append((latest, step))
        elif message["role"] == "assistant":
            latest = step
        for index, call in reversed([*enumerate(message.get("tool_calls", ()))]):
            waiting[str(call.get("id") or call["function"]["name"])].appendleft((step, index))
        steps.append(step)

    # A result that names no call answers the first open one of the turn that it follows.
    gaps = {id(s): deque(i for i, r in enumerate(s.results) if not r) for s in steps if s.results}
    placed = set()
    for before, step in unmatched:
        if before and (open_calls := gaps.get(id(before))):
            before.results[open_calls.popleft()] = step.message
            placed.add(id(step))
    return [step for step in steps if id(step) not in placed]


def _results(step: _Step, needs_all: bool) -> list[Message]:
    """Most templates print no ids, so a missing result needs a stand-in if another follows."""
    calls, results = step.message["tool_calls"], step.results
    while results and not (results[-1] or needs_all):
        results.pop()
    if len({str(call.get("id")) for call in calls}) < len(calls):
        for index, call in enumerate(calls):
            call["id"] = f"call{index:05}"
    return [
        (result or says("tool", _NO_RESULT))
        | ({"tool_call_id": call["id"]} if "id" in call else {})
        for call, result in zip(calls, results, strict=False)
    ]


def _fitted(
    message: Message, results: list[Message], capabilities: Capabilities
) -> Iterator[Message]:
    calls = message["tool_calls"]
    if capabilities.prints_calls and len(calls) > 1 and not capabilities.takes_parallel_calls:
        for index, call in enumerate(calls):
            alone = (says(message["role"], "") if index else message) | {"tool_calls": [call]}
            yield from _fitted(alone, results[index : index + 1], capabilities)
        return
    if capabilities.prints_calls:
        yield message | {"tool_calls": [_call_as_wanted(call, capabilities) for call in calls]}
    else:
        yield _with_calls_as_content(message, capabilities)
    if capabilities.marks_results:
        yield from (_with_short_id(each, "tool_call_id", capabilities) for each in results)
    elif results:
        turn = _as_user(results, capabilities)
        yield turn | {"content": f"{turn['content']}\n{_AFTER_RESULTS}"}


def _call_as_wanted(call: Message, capabilities: Capabilities) -> Message:
    if capabilities.wants_arguments_as_text:
        function = call["function"]
        call = call | {"function": function | {"arguments": dumps(function["arguments"])}}
    return _with_short_id(call, "id", capabilities)


def _with_calls_as_content(message: Message, capabilities: Capabilities) -> Message:
    notation, thought, message = (
        capabilities.call_format or LLAMA,
        capabilities.thought,
        {**message},
    )
    functions = (call["function"] for call in message.pop("tool_calls"))
    calls = notation.write([(each["name"], each["arguments"]) for each in functions])
    content = "\n".join(filter(None, [message["content"], calls]))
    if thought and message.get("reasoning_content") and not capabilities.prints_reasoning:
        content = thought.around(message["reasoning_content"]) + content
    return message | {"content": content}


def _as_user(results: list[Message], capabilities: Capabilities) -> Message:
    """Unmarked, a result reads as a new request, and the model calls the tool again."""
    opener, closer = capabilities.result_marks
    marked = [says("user", f"{opener}\n{each['content']}\n{closer}") for each in results]
    return joined(marked, like=marked[0], gap="\n")


def _with_short_id(fields: Message, key: str, capabilities: Capabilities) -> Message:
    given: Any = fields.get(key)
    if capabilities.takes_any_id or re.fullmatch("[0-9A-Za-z]{9}", str(given)):
        return fields
    return fields | {key: sha256(ascii(given).encode()).hexdigest()[:9]}


class TextBeforeCalls:
    """Puts a message's text before its calls, for a template that drops it or prints it after.

    The text leaves the message, whose first call gets a tag before its name. In the rendered
    prompt the tag shows where the text belongs. As a message of its own the text would not do:
    Mistral's templates refuse it, and most of Gemma 4's close the model's turn after it.
    """

    def __init__(self, capabilities: Capabilities) -> None:
        self._capabilities = capabilities
        self._texts: dict[str, str] = {}  # by number
        self._tag = secrets.token_hex(8)  # no caller's text can hold it

    def take_out(self, message: Message) -> Message:
        calls = message.get("tool_calls")
        if not calls or not message["content"] or self._capabilities.prints_text_before_calls:
            return message
        number = str(len(self._texts))
        self._texts[number] = message["content"].strip()
        function = calls[0]["function"]
        name = f"{self._tag}{number}{self._tag}{function['name']}"
        tagged = calls[0] | {"function": function | {"name": name}}
        return message | {"content": "", "tool_calls": [tagged, *calls[1:]]}

    def put_back(self, prompt: str) -> str:
        if not self._texts:
            return prompt
        start, notation = self._capabilities.call_start, self._capabilities.call_format
        pieces = prompt.split(self._tag)
        for index in range(1, len(pieces), 2):
            if text := self._texts.pop(pieces[index], ""):  # a result may repeat the name
                before = pieces[index - 1].removesuffix(start)
                text = notation.preamble(text, start) if notation else text
                pieces[index - 1] = before + text + pieces[index - 1][len(before) :]
        return "".join(pieces[::2])
