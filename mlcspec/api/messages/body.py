"""A request to Anthropic's Messages."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from mlcspec.api.constraints import OutputFormat
from mlcspec.api.content import (
    PARTS,
    Content,
    ContentPart,
    OtherEntry,
    Said,
    TextPart,
    ThinkingPart,
    as_parts,
    readable,
    refuse_media,
    said_in,
    together,
)
from mlcspec.api.conversation import MOST_COUNTED, Conversation, ConversationBody, Turn, assembled
from mlcspec.api.fields import (
    JsonObject,
    Listed,
    RequestObject,
    Stored,
    TypedObject,
    Unsupported,
    by_type,
)
from mlcspec.api.format import Json
from mlcspec.api.job import ServedModel
from mlcspec.api.messages.tools import AnyTool, MessagesTool
from mlcspec.api.tools import toolset
from mlcspec.text.tools import Toolset

_BILLING_NOTE = "x-anthropic-billing-header:"  # differs each time, so no prefix would be cached


class ToolUseBlock(ContentPart):
    id: str
    name: str
    input: JsonObject = {}


class ToolResultBlock(ContentPart):
    tool_use_id: str
    content: Content = []
    is_error: bool = False
    status: str = "completed"

    def said(self) -> Said:
        status = "failed" if self.is_error else self.status
        lead = {"failed": "Error: ", "running": "Still running: "}.get(status, "")
        said = said_in(self.content)
        return lead + said if isinstance(said, str) else together([lead, said])


class CompactionBlock(ContentPart):
    """A summary that stands for earlier messages."""

    content: str = ""

    def as_text(self) -> str:
        return self.content


class ChangedTool(TypedObject):
    name: str | None = None
    definition: AnyTool | None = None


class ToolChangeBlock(ContentPart):
    tool: ChangedTool


_BLOCKS = PARTS | {
    **dict.fromkeys(["tool_use", "server_tool_use", "mcp_tool_use"], ToolUseBlock),
    **dict.fromkeys(["tool_result", "mcp_tool_result"], ToolResultBlock),
    **dict.fromkeys(["tool_addition", "tool_removal"], ToolChangeBlock),
    **dict.fromkeys(["fallback", "mcp_tool_listing"], ContentPart),
    "compaction": CompactionBlock,
}


class OutputConfig(RequestObject):
    format: OutputFormat | None = None
    effort: str | None = None


class MessageParam(RequestObject):
    role: Literal["system", "user", "assistant"]
    content: Annotated[
        Listed[Annotated[ContentPart, by_type(_BLOCKS, OtherEntry)]], BeforeValidator(as_parts)
    ] = []
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: OutputConfig | None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if not self.model_fields_set & {"content", "output_config"}:
            raise ValueError("a message needs content")
        return self

    def turns(self) -> list[Turn]:
        """Each tool's result is a turn, and so is what stands between them."""
        empty = Turn(self.role)
        pieces = (piece for piece in map(self._piece, self.content) if piece != empty)
        return assembled(pieces, self.role) or [empty] * (self.role != "system")

    def _piece(self, block: ContentPart) -> Turn:
        match block:
            case ThinkingPart() if self.role == "assistant":
                return Turn("assistant", reasoning_content=block.as_text())
            case ToolUseBlock():
                return Turn.of_call(block.id, block.name, block.input)
            case ToolResultBlock():
                return Turn("tool", block.said(), tool_call_id=block.tool_use_id)
            case OtherEntry(fields={"tool_use_id": str(call), "content": result}):  # a server's
                return Turn("tool", readable(result), tool_call_id=call)
        return Turn(self.role, block.said())


class MessagesToolChoice(RequestObject):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class ThinkingConfig(RequestObject):
    type: str = "disabled"
    budget_tokens: int | None = Field(default=None, ge=1)


class MessagesBody(ConversationBody):
    messages: Listed[MessageParam] = Field(min_length=1)
    system: Content = []
    tools: Listed[AnyTool] = []
    tool_choice: MessagesToolChoice = MessagesToolChoice()
    thinking: ThinkingConfig = ThinkingConfig()
    output_config: OutputConfig = OutputConfig()
    older_format: OutputFormat = Field(OutputFormat(), alias="output_format")

    thread: Stored = None
    compaction: Unsupported = None

    def output_format(self) -> tuple[OutputFormat, str]:
        return self.output_config.format or self.older_format, "output_config"

    def conversation(self) -> Conversation:
        last = self.messages[-1].content
        if not any(isinstance(block, ToolResultBlock) for block in last):
            refuse_media(last, "messages")
        system = said_in(part for part in self.system if not _is_billing_note(part))
        turns, effort = [Turn("system", system)] if system else [], self.output_config.effort
        last_user = max((i for i, m in enumerate(self.messages) if m.role == "user"), default=0)
        for index, message in enumerate(self.messages):
            if message.clear_at == "never" or index >= last_user:
                turns += message.turns()
            effort = (message.output_config and message.output_config.effort) or effort
        if len(turns) > 1 and turns[-1] == Turn("assistant"):
            turns.pop()
        return Conversation(
            turns=turns,
            tools=self._toolset(),
            thinking=self.thinking.type != "disabled",
            effort=effort,
            reasoning_budget=self.thinking.budget_tokens,
            continues=any(turn.role == "assistant" and not turn.tool_calls for turn in turns[-1:]),
        )

    def count_tokens(self, model: ServedModel) -> Json:
        prompt = self.prompt(model, self.conversation(), max(model.context_size, MOST_COUNTED))
        return {"input_tokens": len(prompt.ids)}

    def _toolset(self) -> Toolset | None:
        tools = {tool.name: tool for tool in self.tools if isinstance(tool, MessagesTool)}
        last_change: dict[str | None, str] = {}
        for block in (block for message in self.messages for block in message.content):
            if isinstance(block, ToolChangeBlock):
                name = block.tool.name
                if isinstance(added := block.tool.definition, MessagesTool):
                    name, tools[added.name] = added.name, added
                last_change[name] = block.type
        offered = [
            t.function() for t in tools.values() if last_change.get(t.name) != "tool_removal"
        ]
        choice = self.tool_choice
        mode = "required" if choice.type in ("any", "tool") else choice.type
        name = choice.name if choice.type == "tool" else None
        return toolset(offered, mode, not choice.disable_parallel_tool_use, name)


def _is_billing_note(part: ContentPart) -> bool:
    return isinstance(part, TextPart) and part.text.startswith(_BILLING_NOTE)
