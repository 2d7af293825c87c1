"""What Chat Completions, Responses and Messages each come down to, and its job."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Self

from mlcspec.api.body import Body
from mlcspec.api.content import Said, lines, together
from mlcspec.api.fields import JsonObject, RequestObject
from mlcspec.api.job import Job, ServedModel
from mlcspec.text.tokenizer.tokenizer import Encoded
from mlcspec.text.tools import Toolset

MOST_COUNTED = 2**18  # tokens. Clients count to learn how far beyond the context they are


@dataclass
class Turn:
    role: str
    content: Said = ""
    name: str | None = None
    reasoning_content: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    tool_call_id: str | None = None  # of the call that a tool's turn answers

    @classmethod
    def of_call(cls, id: str, name: str, arguments: str | dict[str, Any]) -> Self:
        function = {"name": name, "arguments": arguments}
        return cls("assistant", tool_calls=[{"id": id, "type": "function", "function": function}])

    def message(self) -> dict[str, Any]:
        """Templates test whether a key is there, so empty ones are left out."""
        given = {name: value for name, value in vars(self).items() if value}
        return given | {"content": self.content}


def assembled(pieces: Iterable[Turn], role: str) -> list[Turn]:
    """For APIs that give one turn of a `role` as several blocks: reasoning, text and calls."""
    turns: list[Turn] = []
    for is_split, group in groupby(pieces, lambda piece: piece.role == role):
        run = list(group)
        if is_split:
            said = together(piece.content for piece in run)
            reasoning = lines(piece.reasoning_content for piece in run)
            calls = [call for piece in run for call in piece.tool_calls]
            run = [Turn(role, said, reasoning_content=reasoning, tool_calls=calls)]
        turns += run
    return turns


class ReasoningOptions(RequestObject):
    effort: str | None = None


@dataclass(frozen=True, kw_only=True)
class Conversation:
    turns: Sequence[Turn]
    tools: Toolset | None
    thinking: bool | None  # None: as the template has it
    effort: str | None = None  # the level of reasoning, as the client names it
    reasoning_budget: int | None = None
    continues: bool = False  # the answer goes on inside the last turn
    opens_answer: bool = True  # unless it continues


class ConversationBody(Body):
    chat_template_kwargs: JsonObject = {}

    def conversation(self) -> Conversation:
        raise NotImplementedError

    def prompt(self, model: ServedModel, conversation: Conversation, most_tokens: int) -> Encoded:
        schema = self.sampling_fields().get("json_schema")
        return model.chat_prompt(
            [turn.message() for turn in conversation.turns],
            most_tokens,
            cache_salt=self.cache_salt,
            tools=conversation.tools,
            json_schema=model.tokenizer.schema_to_show(schema, model.context_size),
            thinking=conversation.thinking,
            effort=conversation.effort,
            variables=self.chat_template_kwargs,
            add_generation_prompt=conversation.opens_answer,
            continue_final_message=conversation.continues,
        )

    def job(self, model: ServedModel) -> Job:
        sampling, conversation = self.sampling(model), self.conversation()
        prompt = self.prompt(model, conversation, model.context_size)
        return Job(
            [prompt.ids],
            sampling,
            self.answers,
            self.stream,
            chat=True,
            tools=conversation.tools,
            continues=conversation.continues,
            reasoning_budget=conversation.reasoning_budget,
            cache_breakpoint=prompt.cache_breakpoint,
            pictures=prompt.pictures,
        )


def thinks_at(effort: str | None) -> bool | None:
    return None if effort is None else effort != "none"
