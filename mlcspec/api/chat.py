"""OpenAI's Chat Completions."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from mlcspec.api.choices import ChoicesBody, ChoicesFormat, token_name
from mlcspec.api.content import Content, refuse_media, text_of
from mlcspec.api.fields import Fields, Lacking, Listed, lacking
from mlcspec.api.job import Job, Model, Step
from mlcspec.api.replies import (
    ChatChoice,
    ChatChunkChoice,
    ChatLogprobs,
    ChosenLogprob,
    Reply,
    ReplyMessage,
    TopLogprob,
)
from mlcspec.engine.types import MAX_LOGPROBS, TokenLogprob
from mlcspec.errors import RequestError


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content = []
    name: str | None = None  # for the chat template, which may write it
    reasoning_content: str | None = None
    tool_calls: Lacking = None
    function_call: Lacking = None
    audio: Lacking = None
    images: Lacking = None
    prefix: Lacking = None

    def turn(self) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role
        turn = self.model_dump(include={"name", "reasoning_content"}, exclude_none=True)
        return turn | {"role": role, "content": text_of(self.content)}


class ChatBody(ChoicesBody):
    messages: Listed[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=-1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)

    tools: Lacking = None
    tool_choice: Annotated[None, lacking("none", "auto")] = None
    functions: Lacking = None
    function_call: Annotated[None, lacking("none", "auto")] = None
    modalities: Annotated[None, lacking(["text"])] = None
    audio: Lacking = None

    def sampling_fields(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        fields = super().sampling_fields()
        if self.max_completion_tokens is not None:
            fields["max_tokens"] = self.max_completion_tokens
        return fields | {"logprobs": self.top_logprobs if self.logprobs else None}

    def job(self, model: Model) -> Job:
        refuse_media(self.messages[-1].content, "messages")
        sampling, turns = self.sampling(model), [message.turn() for message in self.messages]
        prompt = model.tokenizer.encode_chat(turns, model.context_size)
        return Job([prompt], sampling, self.n, chat=True, stream=self.stream)


class ChatFormat(ChoicesFormat[ChatBody]):
    body_type = ChatBody
    id_prefix = "chatcmpl-"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def opening(self) -> list[Reply]:
        return [self.heartbeat()]

    def choices(self, step: Step, is_first: bool) -> Iterator[ChatChoice | ChatChunkChoice]:
        # Clients join a stream's fields, so the role is sent once.
        message = ReplyMessage(role="assistant" if is_first else None, content=step.output.text)
        logprobs = None
        if self.body.logprobs:
            logprobs = ChatLogprobs(content=[*map(self._chosen, step.output.logprobs)])
        index, reason = step.index, step.ending.reason if step.ending else None
        if self.body.stream:
            yield ChatChunkChoice(
                index=index, finish_reason=reason, delta=message, logprobs=logprobs
            )
        else:
            yield ChatChoice(index=index, finish_reason=reason, message=message, logprobs=logprobs)

    def _chosen(self, entry: TokenLogprob) -> ChosenLogprob:
        top = [self._scored(token, logprob) for token, logprob in entry.top]
        return ChosenLogprob(**vars(self._scored(entry.token_id, entry.logprob)), top_logprobs=top)

    def _scored(self, token: int, logprob: float) -> TopLogprob:
        data = self.model.tokenizer.token_bytes(token)
        return TopLogprob(token=token_name(data), logprob=logprob, bytes=list(data))
