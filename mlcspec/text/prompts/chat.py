"""A conversation as the text of a prompt, in which only the template can write markers."""

import json
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from operator import itemgetter
from typing import Any

from mlcspec.errors import RequestError
from mlcspec.templates import OWN, Template
from mlcspec.text import harmony
from mlcspec.text.grammars.schema import ANY_OBJECT, Schema
from mlcspec.text.prompts.capabilities import QUESTION, Capabilities
from mlcspec.text.prompts.history import fitted
from mlcspec.text.prompts.message_escaping import MessageEscaper
from mlcspec.text.prompts.messages import Message, checked, joined, says
from mlcspec.text.prompts.picture_tags import PictureTags
from mlcspec.text.prompts.tool_schemas import with_defaults_as_text, written_out
from mlcspec.text.prompts.tool_steps import TextBeforeCalls
from mlcspec.text.thoughts import SWITCHES, nearest_effort
from mlcspec.text.tokenizer.files import TokenizerFiles
from mlcspec.text.tools import Toolset

_RESERVED = ("messages", "tools", "add_generation_prompt", "continue_final_message")
_BLANK_TOOL = {"description": "", "parameters": {"type": "object", "properties": {}}}
_MOST_SCHEMA_GROWTH = 2**20  # characters, over all the tools of a request
_NO_MORE_CALLS = "Do not call a tool now. Answer with what you already know."

# These show where a place in a message went in the rendered text.
_CUT = "\ufdd1cut\ufdd1 "  # its space shows whether the template trims
# These are random, so that no caller's text holds one and has a part of it taken out.
_BREAKPOINT = str(secrets.randbits(128))
_DEFAULT_SYSTEM = str(secrets.randbits(128))  # SmolLM3 would cut "/think" out of the real text


@dataclass(frozen=True)
class ChatOptions:
    """The template's own `variables` overrule `thinking` and `effort`."""

    tools: Toolset | None = None
    json_schema: Schema | None = None  # that the answer is held to
    thinking: bool | None = None  # None: as the template has it
    effort: str | None = None  # of reasoning
    variables: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @property
    def opens_answer(self) -> bool:
        return self.add_generation_prompt and not self.continue_final_message


class Chat:
    def __init__(
        self,
        template: Template,
        files: TokenizerFiles,
        added: Collection[str],
        special: Collection[str],
    ) -> None:
        self._plain = Capabilities(template, files.named_tokens, added, has_tools=False)
        if template.name == OWN and files.tool_template:
            template = replace(template, source=files.tool_template)
        self._with_tools = Capabilities(template, files.named_tokens, added, has_tools=True)
        self._escaper = MessageEscaper(self._plain, self._with_tools, added, special)
        self.markers, self.turn_markers = self._escaper.markers, self._escaper.turn_markers
        self.calls, self.thought = self._with_tools.call_format, self._plain.thought
        self.is_harmony = self._plain.is_harmony

    def prompt(
        self, messages: Sequence[Mapping[str, Any]], options: ChatOptions, tags: PictureTags
    ) -> tuple[str, int]:
        """The text, and how many of its characters the next question will leave as they are."""
        default_system = ""
        try:
            turns = [checked(message, tags.tag) for message in messages]
            tools = self._offered(options.tools, turns)
            capabilities = self._with_tools if tools else self._plain
            variables = self._variables(tools, options, capabilities)
            turns = [self._escaper.escaped(turn, capabilities) for turn in turns]
            _mark_last_question(_settled(turns) if self.is_harmony else turns)
            turns[-1]["content"] += _CUT * options.continue_final_message
            if options.json_schema is not None:
                # The template's default system message may say how to reason or call, so it stays.
                if turns[0]["role"] != "system":
                    default_system = self._default_system(options, capabilities)
                    turns.insert(0, says("system", _DEFAULT_SYSTEM if default_system else ""))
                told = says("system", self._escaper.escape(schema_instruction(options.json_schema)))
                turns[0] = joined([turns[0], told], like=turns[0])
            if tools and not tools.callable and options.opens_answer:
                turns.append(says("system", _NO_MORE_CALLS))
            turns = fitted(turns, capabilities, options.opens_answer)
        except RecursionError:
            raise RequestError("The messages or tools are nested too deeply.", "messages") from None

        texts = TextBeforeCalls(capabilities)
        shown = [texts.take_out(tags.as_parts(turn, capabilities.prints_images)) for turn in turns]
        text = tags.expanded(texts.put_back(capabilities.render(shown, variables)))
        text = text.replace(_DEFAULT_SYSTEM, default_system)
        stable = max(text.find(_BREAKPOINT), 0) if capabilities.keeps_last_question else 0
        text = text.replace(_BREAKPOINT, "")
        if options.continue_final_message:
            return _cut(text), stable
        if options.opens_answer and capabilities.switch not in options.variables:
            if options.thinking and not tools:
                text += self._start_of_thought(text, turns, variables)
            elif options.thinking is not None and not options.thinking:
                text += self._end_of_thought(text, capabilities)
        return text, stable

    def _offered(self, tools: Toolset | None, turns: list[Message]) -> Toolset | None:
        """A model that sees tools tries to call them, even if it may not.

        Once it has made calls it would try anyway, and they stay, as the prefix cache has them.
        """
        if tools and not self.calls:
            is_own = self._plain.template.name == OWN
            fix = "use a model that was trained for them" if is_own else "serve its own template"
            raise RequestError(
                "This model's chat template has no format for tool calls that mlcspec knows. "
                f"Leave tools out, or {fix}.",
                "tools",
            )
        has_called = any("tool_calls" in turn for turn in turns)
        return tools if tools and (tools.callable or has_called) else None

    def _variables(
        self, tools: Toolset | None, options: ChatOptions, capabilities: Capabilities
    ) -> dict[str, Any]:
        if reserved := [name for name in _RESERVED if name in options.variables]:
            raise RequestError(
                f"{reserved[0]} cannot be set as a template variable. Send it in the request.",
                "chat_template_kwargs",
            )
        return {
            **_reasoning_variables(options, capabilities),
            **self._escaper.escaped_values(options.variables),
            "tools": [self._listed(each, tools) for each in tools.definitions] if tools else None,
            "add_generation_prompt": options.opens_answer,
        }

    def _listed(self, tool: Mapping[str, Any], tools: Toolset) -> Any:
        function = dict(tool["function"])
        if "parameters" in function and not self._with_tools.prints_references:
            share = _MOST_SCHEMA_GROWTH // len(tools.definitions)
            function["parameters"] = written_out(function["parameters"], share)
        if "parameters" in function and not self._with_tools.takes_any_default:
            function["parameters"] = with_defaults_as_text(function["parameters"])
        if not self._with_tools.takes_bare_tools:
            function |= {key: blank for key, blank in _BLANK_TOOL.items() if not function.get(key)}
        return self._escaper.escape({**tool, "function": function})

    def _default_system(self, options: ChatOptions, capabilities: Capabilities) -> str:
        switched = _reasoning_variables(options, capabilities)
        if (switch := capabilities.switch) and switch in options.variables:
            switched[switch] = self._escaper.escape(options.variables[switch])
        return capabilities.default_system(switched)

    def _last_turn(self, text: str) -> str:
        ends = (at + len(mark) for mark in self.turn_markers if (at := text.rfind(mark)) >= 0)
        return text[max(ends, default=0) :]

    def _start_of_thought(self, text: str, turns: list[Message], variables: dict[str, Any]) -> str:
        """What starts reasoning where the switch does nothing, as Granite's by a system message."""
        thought, switch = self.thought, self._plain.switch
        if not (thought and switch) or thought.opener in self._last_turn(text):
            return ""
        chat = [*(turn for turn in turns[:1] if turn["role"] == "system"), QUESTION]
        off, on = (self._plain.render(chat, variables | {switch: v}) for v in SWITCHES[switch])
        return thought.opening if off == on else ""

    def _end_of_thought(self, text: str, capabilities: Capabilities) -> str:
        """What stops the reasoning of a model whose template does not."""
        if not (thought := self.thought):
            return ""
        if capabilities.is_harmony:  # a call cannot follow the final channel's header
            return harmony.opening("final") if capabilities is self._plain else thought.around("")
        if thought.is_open_after(last := self._last_turn(text)):
            return thought.closing
        reasons = capabilities.template.name != OWN or capabilities.outline.mentions(thought.closer)
        opens_itself = reasons and not capabilities.switch and thought.closer not in last
        return thought.around("") if opens_itself else ""


def _reasoning_variables(options: ChatOptions, capabilities: Capabilities) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    if options.thinking is not None and capabilities.switch:
        variables[capabilities.switch] = SWITCHES[capabilities.switch][bool(options.thinking)]
    level = nearest_effort(options.effort, capabilities.efforts) if options.effort else None
    if level and options.thinking is not False:
        variables["reasoning_effort"] = level
    elif options.thinking is False and capabilities.is_harmony:  # it has no switch
        variables["reasoning_effort"] = "low"
    return variables


def schema_instruction(schema: Schema) -> str:
    if schema == ANY_OBJECT:
        return "Give your final answer as a JSON object."
    shown = json.dumps(schema, ensure_ascii=False, default=str)
    return f"Give your final answer as JSON that follows this schema:\n{shown}"


def _settled(turns: list[Message]) -> list[Message]:
    """Those before the first call since the last answer. The next answer drops its reasoning."""
    own = [
        (at, "tool_calls" in turn) for at, turn in enumerate(turns) if turn["role"] == "assistant"
    ]
    calls = [at for at, _ in takewhile(itemgetter(1), reversed(own))]
    return turns[: min(calls, default=len(turns))]


def _mark_last_question(turns: list[Message]) -> None:
    """Or the system message, if there is none. A template may trim the spaces at its end."""
    questions = (turn for turn in reversed(turns) if turn["role"] == "user")
    for turn in (*questions, *(turn for turn in turns[:1] if turn["role"] == "system")):
        if text := turn["content"].rstrip():
            turn["content"] = text + _BREAKPOINT + turn["content"][len(text) :]
            return


def _cut(text: str) -> str:
    before, found, after = text.rpartition(_CUT.rstrip())
    if not found:
        raise RequestError(
            "The chat template does not print the last message, so it cannot be continued.",
            "continue_final_message",
        )
    return before if after.startswith(" ") else before.rstrip()
