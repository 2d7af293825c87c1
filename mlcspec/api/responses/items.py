"""The items of a Responses request's input, and the pieces of turns that they stand for."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from mlcspec.api.constraints import OutputFormat
from mlcspec.api.content import (
    Content,
    OtherEntry,
    Said,
    lines,
    readable,
    said_in,
    text_of,
    together,
)
from mlcspec.api.conversation import ReasoningOptions, Turn
from mlcspec.api.fields import (
    NOT_STORED,
    JsonObject,
    Listed,
    RequestObject,
    TypedObject,
    by_type,
    unsupported,
)
from mlcspec.api.responses.tools import Tools, flat_name, offered
from mlcspec.text.prompts.image_parts import placeholder

_RESULT_KEYS = ("output", "outputs", "result", "results", "error")
_BUILT_IN_ARGUMENTS = {  # in the order of each tool's schema
    "shell": ("commands", "timeout_ms", "max_output_length"),
    "local_shell": ("command", "working_directory", "timeout_ms", "env", "user"),
    "apply_patch": ("type", "path", "diff"),
}


class Item(TypedObject):
    """By itself, one that says nothing to the model."""

    id: str = ""
    status: str | None = None

    def turns(self) -> list[Turn]:
        return []


class MessageItem(Item):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    def turns(self) -> list[Turn]:
        return [Turn(self.role, said_in(self.content))]


class ReasoningItem(Item):
    content: Content = []
    summary: Content = []

    def turns(self) -> list[Turn]:
        return [Turn("assistant", reasoning_content=text_of(self.content or self.summary))]


class CallItem(Item):
    call_id: str = ""
    name: str
    namespace: str | None = None
    arguments: str = ""
    input: str | None = None  # a custom tool's

    def turns(self) -> list[Turn]:
        given = self.arguments if self.input is None else {"input": self.input}
        return [Turn.of_call(self.call_id, flat_name(self.name, self.namespace), given)]


class BuiltInCallItem(Item):
    call_id: str = ""
    action: JsonObject = {}  # a shell's
    operation: JsonObject = {}  # apply_patch's
    arguments: JsonObject | str = ""  # tool_search's

    def turns(self) -> list[Turn]:
        """As the model wrote it, so that its tokens are cached. Clients sort keys and add some."""
        name, fields = self.type.removesuffix("_call"), self.action or self.operation
        keys = _BUILT_IN_ARGUMENTS.get(name, ())
        given = {key: fields[key] for key in keys if fields.get(key) not in (None, {})}
        return [Turn.of_call(self.call_id or self.id, name, given or self.arguments)]


class ResultItem(Item):
    call_id: str = ""

    def said(self) -> Said:
        raise NotImplementedError

    def turns(self) -> list[Turn]:
        """A local shell's output has its call's id as its own."""
        return [Turn("tool", self.said(), tool_call_id=self.call_id or self.id)]


class CallOutputItem(ResultItem):
    output: Content = []

    def said(self) -> Said:
        return said_in(self.output)


class PatchOutputItem(CallOutputItem):
    def said(self) -> Said:
        return together([self.status, said_in(self.output)])


class ShellOutcome(TypedObject):
    exit_code: int = 0


class ShellOutput(RequestObject):
    stdout: str = ""
    stderr: str = ""
    outcome: ShellOutcome = ShellOutcome()

    def text(self) -> str:
        end = "Timed out" if self.outcome.type == "timeout" else f"Exit {self.outcome.exit_code}"
        return lines([self.stdout, self.stderr, f"[{end}]"])


class ShellOutputItem(ResultItem):
    output: Listed[ShellOutput] = []

    def said(self) -> Said:
        return lines(command.text() for command in self.output)


class AdditionalToolsItem(Item):
    """For some model names, Codex offers all its tools in this way."""

    role: str = "developer"
    tools: Tools = []


class ToolSearchOutputItem(ResultItem, AdditionalToolsItem):
    def said(self) -> Said:
        names = ", ".join(offered(self.tools))
        return f"These tools can now be called: {names}" if names else "No tools were found."


class TextOptions(RequestObject):
    format: OutputFormat = OutputFormat()


class ConfigurationItem(Item):
    """What it sets holds for all later answers."""

    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions | None = None
    tools: Annotated[None, unsupported(advice="Give the current tools as tools")] = None


class StoredItem(Item):
    """It stands for earlier items that only OpenAI has."""

    @model_validator(mode="after")
    def _refuse(self) -> Self:
        raise ValueError(f"the item {self.type} is not supported. {NOT_STORED}")


class OtherItem(OtherEntry, Item):
    """Mostly the work of a tool that another provider ran, with its result in the same item."""

    def turns(self) -> list[Turn]:
        fields = self.fields
        call = str(fields.get("call_id") or fields.get("id") or "")
        results = [readable(fields[key]) for key in _RESULT_KEYS if fields.get(key)]
        result = placeholder("image") if self.medium == "image" else lines(results)
        answer = Turn("tool", result or "Done.", tool_call_id=call)
        if self.type.endswith("_output"):
            return [answer]
        if not self.type.endswith(("_call", "program")):
            return [Turn("developer", text)] if (text := self.as_text()) else []
        name, unsaid = fields.get("name"), (*_RESULT_KEYS, "type", "status")
        given = fields.get("arguments") or {k: v for k, v in fields.items() if k not in unsaid}
        made = Turn.of_call(call, str(name or self.type.removesuffix("_call")), readable(given))
        return [made] if "call_id" in fields else [made, answer]  # with it, an output follows


_ITEMS: dict[str, type[Item]] = {
    "": MessageItem,
    "message": MessageItem,
    "reasoning": ReasoningItem,
    "function_call": CallItem,
    "function_call_output": CallOutputItem,
    "custom_tool_call": CallItem,
    "custom_tool_call_output": CallOutputItem,
    "shell_call": BuiltInCallItem,
    "shell_call_output": ShellOutputItem,
    "local_shell_call": BuiltInCallItem,
    "local_shell_call_output": CallOutputItem,
    "apply_patch_call": BuiltInCallItem,
    "apply_patch_call_output": PatchOutputItem,
    "tool_search_call": BuiltInCallItem,
    "tool_search_output": ToolSearchOutputItem,
    "additional_tools": AdditionalToolsItem,
    "configuration_update": ConfigurationItem,
    **dict.fromkeys(["mcp_list_tools", "mcp_approval_request", "mcp_approval_response"], Item),
    **dict.fromkeys(["item_reference", "compaction", "compaction_trigger"], StoredItem),
}
Items = Annotated[Listed[Annotated[Item, by_type(_ITEMS, OtherItem)]], Field(min_length=1)]
