"""OpenAI's request bodies. Their types are checked here, and their ranges by the engine."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, Json, ValidationError

from mlcspec.engine.types import MAX_LOGPROBS
from mlcspec.errors import RequestError

# These cannot change an answer. Any other unknown field might, so it is refused.
_IGNORED = {
    "metadata",
    "parallel_tool_calls",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
# Clients send unsupported fields with these values, which ask for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
}
_TOOL_FIELDS = ("function_call", "functions", "tool_choice", "tools")
_NO_TOOLS = "tool calls are not there yet"
_MOST_STOPS = 256  # each is matched on the engine's thread, where other requests wait for it


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_batch(prompt: Any) -> Any:
    is_tokens = isinstance(prompt, list) and prompt and isinstance(prompt[0], int)
    return [prompt] if is_tokens else _listed(prompt)


def _joined_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    if not all(map(_is_text, content)):
        raise ValueError('only text is read, so each part must be {"type": "text", "text": ...}')
    return "".join(part["text"] for part in content)


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and type(part.get("text")) is str


def _plain_role(role: Any) -> Any:
    if role in ("tool", "function"):
        raise ValueError(_NO_TOOLS)
    return "system" if role == "developer" else role


def _no_calls(calls: Any) -> None:
    if calls:
        raise ValueError(_NO_TOOLS)


def _not_supported(value: Any) -> None:
    if value:
        raise ValueError("this is not supported. Leave it out of the request")


def _off_if_false(count: Any) -> Any:
    return None if count is False else count


class Message(BaseModel):
    """Clients add many keys that do not matter, so only those known to matter are refused."""

    model_config = ConfigDict(from_attributes=True)  # a reply's message can be sent back as it is

    role: Annotated[Literal["system", "user", "assistant"], BeforeValidator(_plain_role)]
    tool_calls: Annotated[None, BeforeValidator(_no_calls)] = None
    function_call: Annotated[None, BeforeValidator(_no_calls)] = None
    audio: Annotated[None, BeforeValidator(_not_supported)] = None
    images: Annotated[None, BeforeValidator(_not_supported)] = None
    prefix: Annotated[None, BeforeValidator(_not_supported)] = None  # "continue this message"
    content: Annotated[str, BeforeValidator(_joined_parts)]
    name: str | None = None  # for the chat template, which may write it


class NamedSchema(BaseModel):
    value: dict[str, Any] = Field(alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    mlc_schema: Json[dict[str, Any]] | dict[str, Any] | None = Field(default=None, alias="schema")

    def required_schema(self) -> dict[str, Any] | None:
        if self.type == "text":
            if self.json_schema or self.mlc_schema:
                raise RequestError(
                    'response_format has a schema, so its type must be "json_schema".',
                    "response_format",
                )
            return None
        if self.json_schema:
            return self.json_schema.value
        if self.mlc_schema is not None:
            return self.mlc_schema
        if self.type == "json_schema":
            raise RequestError("response_format needs json_schema.schema.", "response_format")
        return {"type": "object"}


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class DebugConfig(BaseModel, extra="forbid"):
    ignore_eos: bool = False
    pinned_system_prompt: bool = False  # no effect: the prefix cache keeps what is in use


class _SamplingFields(BaseModel):
    """Passed to the engine under the same names. None takes the model's default."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: Annotated[list[str], Field(max_length=_MOST_STOPS), BeforeValidator(_listed)] = []
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    speculative: bool | None = None


class Body(_SamplingFields, extra="forbid"):
    """What chat and text completions have in common."""

    model: str | None = None  # not checked: an engine has one model
    n: int = Field(1, ge=1, le=128)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    debug_config: DebugConfig = DebugConfig()

    @classmethod
    def parse(cls, fields: Any) -> Self:
        if not isinstance(fields, dict):
            raise RequestError("The request must be a JSON object.")
        meant = {
            name: value
            for name, value in fields.items()
            if value is not None and name not in _IGNORED and value not in _NEUTRAL.get(name, ())
        }
        try:
            return cls.model_validate(meant)
        except ValidationError as error:
            raise _explained(error) from None

    def prompts(self) -> Sequence[Any]:
        raise NotImplementedError

    def sampling_fields(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in _SamplingFields.model_fields}
        fields["ignore_eos"] = self.ignore_eos or self.debug_config.ignore_eos
        fields["json_schema"] = self.response_format.required_schema()
        return fields


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)

    def prompts(self) -> Sequence[Any]:
        return [[turn.model_dump(exclude_none=True) for turn in self.messages]]

    def sampling_fields(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        fields = super().sampling_fields()
        if self.max_completion_tokens is not None:
            fields["max_tokens"] = self.max_completion_tokens
        return fields | {"logprobs": self.top_logprobs if self.logprobs else None}


class TextBody(Body):
    prompt: Annotated[list[str] | list[list[int]], BeforeValidator(_as_batch)] = Field(min_length=1)
    echo: bool = False
    logprobs: Annotated[int | None, BeforeValidator(_off_if_false)] = None  # 0 is not off

    def prompts(self) -> Sequence[Any]:
        return self.prompt

    def sampling_fields(self) -> dict[str, Any]:
        scored = self.echo and self.logprobs is not None
        return super().sampling_fields() | {"logprobs": self.logprobs, "prompt_logprobs": scored}


def _explained(error: ValidationError) -> RequestError:
    fault = error.errors()[0]
    path = ".".join(map(str, fault["loc"])) or "A field's name"
    name = str(fault["loc"][0]) if fault["loc"] else None
    if name in _TOOL_FIELDS:
        return RequestError(f"{name} cannot be used: {_NO_TOOLS}.", name)
    if fault["type"] == "extra_forbidden":
        return RequestError(f"{path} is not supported. Leave it out of the request.", name)
    if name == "prompt":
        return RequestError("prompt must be text, token ids, or a list of either.", name)
    return RequestError(f"{path}: {fault['msg'].removeprefix('Value error, ')}.", name)
