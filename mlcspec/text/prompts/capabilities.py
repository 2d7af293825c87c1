"""What a template does with each kind of message, found by rendering small conversations."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from mlcspec.errors import RequestError
from mlcspec.templates import OWN, Template
from mlcspec.templates.outline import Outline
from mlcspec.templates.pool import RenderBudget
from mlcspec.templates.render import render
from mlcspec.text import harmony
from mlcspec.text.calls import HARMONY_CALLS, find_call_format
from mlcspec.text.calls.base import CallFormat
from mlcspec.text.prompts.messages import Message, says
from mlcspec.text.thoughts import (
    EFFORTS,
    GRANITE,
    HARMONY,
    SWITCHES,
    THINK,
    THOUGHT_FORMATS,
    ThoughtFormat,
)
from mlcspec.text.tokenizer.escaping import with_escapes_restored

# The first pair that a vocabulary has. Without any, the first is written as ordinary text.
_RESULT_MARKS = (
    ("<tool_response>", "</tool_response>"),
    ("<|tool_response>", "<tool_response|>"),
    ("[TOOL_RESULTS]", "[/TOOL_RESULTS]"),
)

QUESTION = says("user", "ProbeQuestion")
_FOLLOW_UP, _SYSTEM = says("user", "ProbeFollowUp"), says("system", "ProbeSystem")
_ANSWER, _SECOND_ANSWER = says("assistant", "ProbeAnswer"), says("assistant", "ProbeSecond")
_RESULT = says("tool", "ProbeResult", tool_call_id="probe1234")
_ARGUMENTS_AS_TEXT = '{"key": "ProbeValue"}'


def _tool(key: Mapping[str, Any], **more: Any) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"key": key}, "required": ["key"], **more}
    return {"name": "probe_tool", "description": "Probe", "parameters": parameters}


_TOOL = _tool({"type": "string", "description": "Probe"})


def _call(arguments: Any, call_id: str = "probe1234", calls: int = 1) -> Message:
    function = {"name": "probe_call", "arguments": arguments}
    made = {"id": call_id, "type": "function", "function": function}
    return says("assistant", "", tool_calls=[made] * calls)


class Capabilities:
    """Many templates take another path when they are given tools, so each case has its own."""

    def __init__(
        self,
        template: Template,
        named_tokens: Mapping[str, str],
        added: Collection[str],
        has_tools: bool,
    ) -> None:
        self.template, self.outline = template, Outline.of(template.source)
        self._named_tokens, self._added = named_tokens, added
        self._tool = _TOOL if has_tools else None
        self._prints_images: dict[str, bool] = {}

    def render(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        text = render(self.template, messages, {**self._named_tokens, **variables})
        return with_escapes_restored(text)

    @cached_property
    def is_harmony(self) -> bool:
        marks = (harmony.START, harmony.CHANNEL, harmony.MESSAGE)
        return all(map(self.outline.mentions, marks)) and {*harmony.MARKS} <= {*self._added}

    # Turns

    @cached_property
    def frames(self) -> str:
        """All that it writes around the turns of a conversation without tools."""
        chats = [[_SYSTEM, QUESTION], [QUESTION, _ANSWER, QUESTION], [QUESTION, _ANSWER, _RESULT]]
        unprompted = self._probe([QUESTION, _ANSWER], tools=None, add_generation_prompt=False)
        return "".join(self._probe(chat, tools=None) for chat in chats) + unprompted

    @cached_property
    def prints_turns(self) -> bool:
        return self._shows([QUESTION, _ANSWER, _FOLLOW_UP])

    @cached_property
    def has_generation_prompt(self) -> bool:
        """Otherwise the model's turn begins only where a user's or a tool's ends."""
        return self._opens_answer([QUESTION])

    @cached_property
    def takes_no_question(self) -> bool:
        return self.has_generation_prompt and self._shows([_SYSTEM])

    @cached_property
    def takes_answer_first(self) -> bool:
        chat, as_user = [_ANSWER, QUESTION], [_ANSWER | {"role": "user"}, QUESTION]
        return self._shows(chat) and self._probe(chat) != self._probe(as_user)

    @cached_property
    def takes_repeated_questions(self) -> bool:
        return self._shows([QUESTION, _FOLLOW_UP])

    @cached_property
    def takes_repeated_answers(self) -> bool:
        """Not if the second gets no header of its own, as in Gemma 4."""
        chat = [QUESTION, _ANSWER, _SECOND_ANSWER, _FOLLOW_UP]
        between = self._probe(chat).partition("ProbeAnswer")[2].partition("ProbeSecond")[0]
        closed = self._probe([QUESTION, _ANSWER], add_generation_prompt=False)
        ending = closed.partition("ProbeAnswer")[2].strip()
        return self._shows(chat) and not (ending and ending.startswith(between.strip()))

    @cached_property
    def roles_that_need_text(self) -> set[str]:
        chat = [_SYSTEM] * self.prints_system + [QUESTION, _ANSWER, _FOLLOW_UP]
        chat += [self._call, _RESULT] * (self.prints_calls and self.marks_results)

        def emptied(role: str) -> list[Message]:
            return [each | {"content": ""} if each["role"] == role else each for each in chat]

        roles = {each["role"] for each in chat} if self._probe(chat) else set()
        return {role for role in roles if not self._probe(emptied(role))}

    @cached_property
    def keeps_last_question(self) -> bool:
        """Whether it is printed in the same way once another follows."""
        start = self._probe([_SYSTEM] * self.prints_system + [QUESTION]).partition("ProbeQ")[0]
        longer = self._probe([_SYSTEM] * self.prints_system + [QUESTION, _ANSWER, _FOLLOW_UP])
        return longer.startswith(start + "ProbeQ")

    def prints_images(self, role: str, placeholder: str) -> bool:
        """Whether a message of that role may be a list of parts with an image among them."""
        if role in ("user", "tool") and role not in self._prints_images:
            parts = [{"type": "text", "text": "ProbeText"}, {"type": "image"}]
            chat = [QUESTION] if role == "user" else [QUESTION, self._call, _RESULT]
            text = self._probe([*chat[:-1], chat[-1] | {"content": parts}])
            self._prints_images[role] = text.count(placeholder) == text.count("ProbeText") == 1
        return self._prints_images.get(role, False)

    # System messages

    @cached_property
    def prints_system(self) -> bool:
        return self._shows([_SYSTEM, QUESTION])

    @cached_property
    def prints_system_only_with_last_question(self) -> bool:
        return not self._shows([_SYSTEM, QUESTION, _ANSWER])

    @cached_property
    def prints_late_system(self) -> bool:
        return self._shows([_SYSTEM, QUESTION, _ANSWER, says("system", "ProbeLate"), _FOLLOW_UP])

    def default_system(self, variables: Mapping[str, Any]) -> str:
        """What it says in place of a system message."""
        before, found, after = self._probe([_SYSTEM, QUESTION], **variables).partition(
            "ProbeSystem"
        )
        text = self._probe([QUESTION], **variables)
        fits = found and text.startswith(before) and text.endswith(after)
        return text[len(before) : len(text) - len(after)] if fits else ""

    # Reasoning

    @cached_property
    def thought(self) -> ThoughtFormat | None:
        """The template's word counts first. Ours speak of marks that a model may not have."""
        if self.is_harmony:
            return HARMONY
        mentions = self.outline.mentions
        known = [each for each in THOUGHT_FORMATS if each.closer in self._added]
        if self.template.name == OWN:
            known[:0] = [t for t in THOUGHT_FORMATS if mentions(t.opener) or mentions(t.closer)]
        if not known or (known[0] is THINK and mentions("<response>")):
            return GRANITE if known else None
        # The blank lines before an answer are as many as the template writes there.
        endings = (text.rpartition(known[0].closer) for text in sorted(self.outline.literals))
        gaps = [after for _, closer, after in endings if closer and after.isspace()]
        return replace(known[0], outer_gap=gaps[0]) if gaps else known[0]

    @cached_property
    def switch(self) -> str | None:
        """Some levels of effort have no "none", and so are no switch."""
        read = (name for name in SWITCHES if name in self.outline.variables)
        return next((n for n in read if SWITCHES[n][0] in {False, *self.outline.literals}), None)

    @cached_property
    def efforts(self) -> list[str]:
        """The levels that it takes. One that prints any word is taken to know the usual three."""
        if "reasoning_effort" not in self.outline.variables:
            return []
        prints_any = "ProbeEffort" in self._probe([QUESTION], reasoning_effort="ProbeEffort")
        known = {*self.outline.literals, *(("low", "medium", "high") if prints_any else ())}
        return [e for e in EFFORTS if e in known and self._probe([QUESTION], reasoning_effort=e)]

    @cached_property
    def prints_reasoning(self) -> bool:
        calling = self._call | {"reasoning_content": "ProbeThought"}
        return "ProbeThought" in self._probe([QUESTION, calling, _RESULT])

    @cached_property
    def prints_thinking_parts(self) -> bool:
        parts = [{"type": "thinking", "thinking": "ProbeThought"}, {"type": "text", "text": "Yes"}]
        text = self._probe([QUESTION, _ANSWER | {"content": parts}, _FOLLOW_UP])
        return bool(self.thought and f"{self.thought.opening}ProbeThought" in text)

    # Tools, calls and results

    @cached_property
    def call_format(self) -> CallFormat | None:
        """None unless it both lists tools and shows how to call them."""
        if self.is_harmony:
            return HARMONY_CALLS if self.prints_calls else None
        if "probe_tool" not in (listing := self._probe([QUESTION])):
            return None
        if self.prints_calls:
            return find_call_format(self._exchange.partition("ProbeQuestion")[2])
        return find_call_format(listing + "".join(sorted(self.outline.literals)))

    @cached_property
    def takes_bare_tools(self) -> bool:
        return bool(self._probe([QUESTION], {"name": "probe_tool"}))

    @cached_property
    def takes_any_default(self) -> bool:
        """gpt-oss's joins that of a listed value to a text, which fails unless it is one."""
        return bool(self._probe([QUESTION], _tool({"type": "integer", "enum": [1], "default": 1})))

    @cached_property
    def prints_references(self) -> bool:
        definitions = {"Part": {"type": "object", "properties": {"probe_field": {}}}}
        tool = _tool({"$ref": "#/$defs/Part"}, **{"$defs": definitions})
        return "probe_field" in self._probe([QUESTION], tool)

    @cached_property
    def wants_arguments_as_text(self) -> bool:
        calls = _call(_ARGUMENTS_AS_TEXT), _call({"key": "ProbeValue"})
        as_text, as_mapping = ("ProbeValue" in self._probe([QUESTION, c, _RESULT]) for c in calls)
        return as_text and not as_mapping

    @cached_property
    def prints_calls(self) -> bool:
        return "ProbeValue" in self._exchange

    @cached_property
    def prints_text_before_calls(self) -> bool:
        if self.is_harmony:  # its template takes that text for reasoning
            return False
        text = self._probe([QUESTION, self._call | {"content": "ProbeAnswer"}, _RESULT])
        return 0 <= text.find("ProbeAnswer") < text.find("probe_call")

    @cached_property
    def call_start(self) -> str:
        """What it prints of a call before the tool's name."""
        pairs = enumerate(zip(self._exchange, self._probe([QUESTION, _ANSWER]), strict=False))
        parted = next((at for at, (ours, theirs) in pairs if ours != theirs), 0)
        return self._exchange[parted:].partition("probe_call")[0]

    @cached_property
    def takes_any_id(self) -> bool:
        call_id = "call_of_any_length"
        chat = [QUESTION, _call(self._arguments, call_id), _RESULT | {"tool_call_id": call_id}]
        return bool(self._probe(chat)) or not self._exchange

    @cached_property
    def takes_parallel_calls(self) -> bool:
        chat = [QUESTION, _call(self._arguments, calls=2), _RESULT, _RESULT]
        return self._probe(chat).count("ProbeValue") > 1

    @cached_property
    def takes_unanswered_calls(self) -> bool:
        chat = [QUESTION, self._call]
        return not self.prints_calls or (self._opens_answer(chat) and self._shows([*chat, _ANSWER]))

    @cached_property
    def marks_results(self) -> bool:
        """Whether it prints a result, and otherwise than as a user's message."""
        as_user = self._probe([QUESTION, self._call, says("user", "ProbeResult")])
        return "ProbeResult" in self._exchange and self._exchange != as_user

    @cached_property
    def result_marks(self) -> tuple[str, str]:
        known = (pair for pair in _RESULT_MARKS if all(mark in self._added for mark in pair))
        return next(known, _RESULT_MARKS[0])

    @cached_property
    def takes_result_without_call(self) -> bool:
        chats = [QUESTION, _RESULT], [QUESTION, _ANSWER, _RESULT, _SECOND_ANSWER]
        return all(map(self._shows, chats))

    @cached_property
    def takes_question_after_result(self) -> bool:
        return self._shows([QUESTION, self._call, _RESULT, _FOLLOW_UP])

    @cached_property
    def _arguments(self) -> Any:
        return _ARGUMENTS_AS_TEXT if self.wants_arguments_as_text else {"key": "ProbeValue"}

    @cached_property
    def _call(self) -> Message:
        return _call(self._arguments)

    @cached_property
    def _exchange(self) -> str:
        return self._probe([QUESTION, self._call, _RESULT])

    def _opens_answer(self, messages: list[Message]) -> bool:
        return self._probe(messages) != self._probe(messages, add_generation_prompt=False)

    def _shows(self, messages: list[Message]) -> bool:
        """Whether the text of every message is printed, in order."""
        words = ".*".join(each["content"] for each in messages if each["content"])
        return bool(re.search(words, self._probe(messages), re.DOTALL))

    def _probe(self, messages: list[Message], tool: Any = None, **variables: Any) -> str:
        """Empty if the template refuses.

        What it finds is kept for all requests, so it takes no part in one's budget. Running out of
        that would read as a refusal. And its thread would give up its turn, though it holds the
        lock of a cached_property, for which the next thread may wait.
        """
        tool = tool or self._tool
        tools = [{"type": "function", "function": tool}] if tool else None
        try:
            with RenderBudget().applied():
                return self.render(messages, {"tools": tools, **variables})
        except RequestError:
            return ""
