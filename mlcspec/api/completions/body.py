"""A request to OpenAI's Chat Completions or text completions."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, ValidationError, WrapValidator

from mlcspec.api.body import Body
from mlcspec.api.completions.messages import USE_TOOLS, ChatMessage, ChatTool, ChatToolChoice
from mlcspec.api.constraints import OutputFormat
from mlcspec.api.content import Content, refuse_media
from mlcspec.api.conversation import Conversation, ConversationBody, ReasoningOptions, thinks_at
from mlcspec.api.fields import MOST_OBJECTS, Listed, RequestObject, Unsupported, unsupported
from mlcspec.api.job import Job, ServedModel
from mlcspec.api.tools import as_typed, toolset
from mlcspec.engine.types import MAX_LOGPROBS
from mlcspec.errors import RequestError
from mlcspec.text.tools import Toolset

_THINK = AliasChoices("think", "enable_thinking")  # Ollama's and Qwen's
_THINKING_BUDGET = AliasChoices(
    "thinking_token_budget", "thinking_budget_tokens", "thinking_budget", "reasoning_budget"
)


class StreamOptions(RequestObject):
    include_usage: bool = False
    include_tokens: bool = False


class Prediction(RequestObject):
    type: Literal["content"] = "content"
    content: Content


class ChoicesBody(Body):
    n: int = Field(1, validation_alias=AliasChoices("n_cmpl", "n"), ge=1, le=128)
    best_of: int = 1
    stream_options: StreamOptions = StreamOptions()
    response_format: OutputFormat = OutputFormat()
    prediction: Prediction | None = None

    @property
    def answers(self) -> int:
        return self.n

    def output_format(self) -> tuple[OutputFormat, str]:
        return self.response_format, "response_format"

    def sampling_fields(self) -> dict[str, Any]:
        if self.best_of > self.n:
            raise RequestError("best_of is not supported. Ask for n answers, and pick.", "best_of")
        parts = self.prediction.content if self.prediction else []
        predicted = "".join(part.as_text() for part in parts)
        return super().sampling_fields() | {"prediction": predicted or None}


def _if_object(value: Any) -> Any:
    return value if isinstance(value, dict) else {}


class ChatReasoning(ReasoningOptions):
    """OpenRouter's `reasoning`, or `thinking` as Anthropic and DeepSeek write it."""

    enabled: bool | None = None
    type: str | None = None
    budget: int = Field(default=-1, validation_alias=AliasChoices("max_tokens", "budget_tokens"))

    @property
    def switch(self) -> bool | None:
        return self.type != "disabled" if self.type else self.enabled


class ChatBody(ChoicesBody, ConversationBody):
    messages: Listed[ChatMessage] = Field(min_length=1)
    tools: Listed[ChatTool] = []
    tool_choice: Annotated[ChatToolChoice, BeforeValidator(as_typed)] = ChatToolChoice(type="auto")
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    reasoning: Annotated[ChatReasoning, BeforeValidator(_if_object)] = Field(
        ChatReasoning(), validation_alias=AliasChoices("reasoning", "thinking")
    )
    think: bool | str | None = Field(None, validation_alias=_THINK)  # a switch or a level
    thinking_budget: int = Field(-1, validation_alias=_THINKING_BUDGET, ge=-1)
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)

    functions: Annotated[None, unsupported(advice=USE_TOOLS)] = None
    function_call: Annotated[None, unsupported("none", "auto", advice=USE_TOOLS)] = None
    modalities: Annotated[None, unsupported(["text"])] = None
    audio: Unsupported = None
    chat_template: Unsupported = None
    documents: Unsupported = None
    add_special_tokens: Unsupported = None
    echo: Unsupported = None

    def sampling_fields(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        count = self.top_logprobs if self.logprobs else None
        return super().sampling_fields() | {"logprobs": count}

    def conversation(self) -> Conversation:
        last, roles = self.messages[-1], {message.role for message in self.messages[-2:]}
        if "tool" not in roles:
            refuse_media(last.content or (), "messages")
        level, switch = (self.think, None) if isinstance(self.think, str) else (None, self.think)
        effort = self.reasoning_effort or self.reasoning.effort or level
        switches = (switch, self.reasoning.switch, thinks_at(effort))
        thinking = next((each for each in switches if each is not None), None)
        budget = max(self.thinking_budget, self.reasoning.budget)
        return Conversation(
            turns=[message.turn() for message in self.messages],
            tools=self._toolset(),
            thinking=False if budget == 0 else thinking,
            effort=effort,
            reasoning_budget=budget if budget > 0 else None,
            continues=self.continue_final_message or last.prefix,
            opens_answer=self.add_generation_prompt,
        )

    def _toolset(self) -> Toolset | None:
        offer = partial(toolset, [tool.definition() for tool in self.tools])
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if choice.function:
            return offer("required", parallel, choice.function.name)
        if only := choice.allowed_tools:
            names = {tool.definition().name for tool in only.tools}
            return offer(only.mode, parallel, allowed=names)
        if choice.type in ("function", "custom", "allowed_tools"):
            raise RequestError(f"tool_choice needs its field {choice.type}.", "tool_choice")
        return offer(choice.type, parallel)


def _as_batch(prompt: Any, check: Any) -> Any:
    is_tokens = isinstance(prompt, list) and prompt and isinstance(prompt[0], int)
    if isinstance(prompt, list) and not is_tokens and len(prompt) > MOST_OBJECTS:
        raise RequestError(f"prompt is a list of over {MOST_OBJECTS} prompts. Split it.")
    try:
        return check([prompt] if is_tokens or isinstance(prompt, str) else prompt)
    except ValidationError:
        raise RequestError("prompt must be text, token ids, or a list of either.") from None


def _off_if_false(count: Any) -> Any:
    return None if count is False else count


class TextBody(ChoicesBody):
    prompt: Annotated[
        Listed[str] | Listed[Listed[int]], Field(min_length=1), WrapValidator(_as_batch)
    ]
    suffix: str = ""
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: Annotated[int | None, BeforeValidator(_off_if_false)] = None  # 0 is not off

    @property
    def answers(self) -> int:
        return len(self.prompt) * self.n

    def sampling_fields(self) -> dict[str, Any]:
        scored = self.echo and self.logprobs is not None
        return super().sampling_fields() | {"logprobs": self.logprobs, "prompt_logprobs": scored}

    def job(self, model: ServedModel) -> Job:
        sampling = self.sampling(model)
        prompts = [self._tokens(prompt, model) for prompt in self.prompt]
        if self.suffix:
            stops = [*sampling.stop_token_ids, *model.tokenizer.infill.stop_ids]
            sampling = replace(sampling, stop_token_ids=stops)
        return Job(prompts, sampling, self.n, self.stream)

    def _tokens(self, prompt: str | list[int], model: ServedModel) -> list[int]:
        if not self.suffix:
            if not isinstance(prompt, str):
                return prompt
            return encode_prompt(model, prompt, model.context_size, self.add_special_tokens)
        if self.echo or not isinstance(prompt, str):
            raise RequestError("suffix needs a prompt of text, and no echo.", "suffix")
        return model.tokenizer.encode_infill(prompt, self.suffix, model.context_size)


def encode_prompt(model: ServedModel, text: str, most: int, add_special_tokens: bool) -> list[int]:
    ids = model.tokenizer.encode(text, most)
    if add_special_tokens:
        return ids
    added = model.tokenizer.encode("")
    is_spelled = text.startswith(model.tokenizer.decode(added, skip_special_tokens=False))
    return ids if is_spelled else ids[len(added) :]
