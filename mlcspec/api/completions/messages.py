"""The messages and tools of a request to Chat Completions."""

from itertools import groupby
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from mlcspec.api.content import (
    Content,
    ContentPart,
    ImagePart,
    Said,
    ThinkingPart,
    as_parts,
    said_in,
    text_of,
    together,
)
from mlcspec.api.conversation import Turn
from mlcspec.api.fields import JsonObject, Listed, RequestObject, Unsupported, unsupported
from mlcspec.api.tools import CustomDefinition, FunctionDefinition
from mlcspec.errors import RequestError

USE_TOOLS = "Use tools and tool_calls, which replaced it"
_FUNCTION_OR_CUSTOM = AliasChoices("function", "custom")


def _if_text(value: Any) -> str | None:
    """Some routers keep their own objects under these names."""
    return value if isinstance(value, str) else None


_TextOrNothing = Annotated[str | None, BeforeValidator(_if_text)]


class ChatFunctionCall(RequestObject):
    name: str
    arguments: JsonObject | str = ""
    input: str | None = None  # a custom tool's


class ChatToolCall(RequestObject):
    id: str = ""
    type: Literal["function", "custom"] = "function"
    function: ChatFunctionCall = Field(validation_alias=_FUNCTION_OR_CUSTOM)

    def turn(self) -> Turn:
        call = self.function
        given = call.arguments if call.input is None else {"input": call.input}
        return Turn.of_call(self.id, call.name, given)


class ChatMessage(RequestObject):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None  # for the chat template, which may write it
    reasoning_content: _TextOrNothing = None
    reasoning: _TextOrNothing = None  # vLLM's name for it
    thinking: _TextOrNothing = None  # Ollama's
    refusal: str | None = None
    tool_calls: Listed[ChatToolCall] = []
    tool_call_id: str | None = None
    images: Listed[str] = []  # Ollama's, in base64
    prefix: bool = False  # Mistral's and DeepSeek's way to say continue_final_message

    function_call: Annotated[None, unsupported(advice=USE_TOOLS)] = None
    audio: Unsupported = None

    @model_validator(mode="after")
    def _asks_something(self) -> Self:
        if self.role == "user" and self.content is None and not self.images:
            raise ValueError("a user's message needs content")
        return self

    def turn(self) -> Turn:
        images = (ImagePart(type="image", data=each) for each in self.images)
        content = [*images, *(self.content or ())]
        has_thinking = any(isinstance(part, ThinkingPart) for part in content)
        return Turn(
            self.role,
            _with_thinking(content) if has_thinking else together([said_in(content), self.refusal]),
            self.name,
            self.reasoning_content or self.reasoning or self.thinking or "",
            [each for call in self.tool_calls for each in call.turn().tool_calls],
            self.tool_call_id,
        )


def _with_thinking(content: list[ContentPart]) -> Said:
    """Some templates print thinking where it stands in a message."""
    parts = []
    for thinks, run in groupby(content, lambda part: isinstance(part, ThinkingPart)):
        if thinks:
            parts.append({"type": "thinking", "thinking": text_of(run)})
        else:
            parts += as_parts(said_in(run))
    return parts


class ChatTool(RequestObject):
    type: Literal["function", "custom"] = "function"
    function: FunctionDefinition | None = None
    custom: CustomDefinition | None = None

    def definition(self) -> FunctionDefinition:
        if function := self.custom.function() if self.custom else self.function:
            return function
        raise RequestError(f"tools: {self.type}: Field required.", "tools")


class AllowedTools(RequestObject):
    mode: Literal["auto", "required"] = "auto"
    tools: Listed[ChatTool]


class ChatToolChoice(RequestObject):
    type: Literal["auto", "none", "required", "function", "custom", "allowed_tools"] = "function"
    function: FunctionDefinition | None = Field(default=None, validation_alias=_FUNCTION_OR_CUSTOM)
    allowed_tools: AllowedTools | None = None
