"""What each API's tools and tool_choice come down to."""

import json
import secrets
import string
from collections.abc import Collection, Sequence
from typing import Any, Literal, Self

from pydantic import model_validator

from mlcspec.api.fields import JsonObject, RequestObject, TypedObject
from mlcspec.errors import RequestError
from mlcspec.text.tools import Toolset

STRING, INTEGER = {"type": "string"}, {"type": "integer"}


class FunctionDefinition(RequestObject):
    name: str
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class GrammarFunction(FunctionDefinition):
    """A custom tool's function, whose one argument must follow a grammar."""

    grammar: tuple[str, str]  # syntax and definition


class ToolGrammar(RequestObject):
    syntax: Literal["lark", "regex"] = "lark"
    definition: str | None = None


class CustomToolFormat(ToolGrammar):
    type: Literal["text", "grammar"] = "text"
    grammar: ToolGrammar | None = None  # Chat Completions nests it


class CustomDefinition(RequestObject):
    """It takes free text. Models call only functions, so to them it is one with one argument."""

    name: str
    description: str | None = None
    format: CustomToolFormat | None = None

    def function(self) -> FunctionDefinition:
        text, given = dict(STRING), self.format and (self.format.grammar or self.format)
        schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        fields: dict[str, Any] = {
            "name": self.name,
            "description": self.description,
            "parameters": schema,
        }
        if not (given and given.definition):
            return FunctionDefinition(**fields)
        text["description"] = f"In this {given.syntax} grammar: {given.definition}"
        return GrammarFunction(**fields, grammar=(given.syntax, given.definition))


class ScreenTool(TypedObject):
    """The client runs it, so skipping it would leave the model without a tool that it needs."""

    @model_validator(mode="after")
    def _refuse(self) -> Self:
        raise ValueError(
            f"the tool {self.type} is not supported: its actions are known only to its maker's "
            "models. Leave it out, or offer those actions as functions"
        )


def object_schema(required: list[str], /, **properties: Any) -> dict[str, Any]:
    closed = {"required": required, "additionalProperties": False}
    return {"type": "object", "properties": properties} | closed


def free_text(arguments: str) -> str:
    """A custom tool's input, from the arguments that the model gave to its function."""
    text = json.loads(arguments).get("input")
    return text if isinstance(text, str) else arguments


def toolset(
    functions: Sequence[FunctionDefinition],
    mode: str,
    parallel: bool,
    name: str | None = None,
    allowed: Collection[str] | None = None,
) -> Toolset | None:
    """`mode` is auto, none or required. A `name` requires that one function."""
    keys = set(FunctionDefinition.model_fields)
    tools = [
        {"type": "function", "function": function.model_dump(include=keys, exclude_none=True)}
        for function in functions
        if allowed is None or function.name in allowed
    ]
    if not tools and (name or mode == "required"):
        raise RequestError("tool_choice asks for a call, so give tools too.", "tool_choice")
    choice = {"type": "function", "function": {"name": name}} if name else mode
    grammars = {each.name: each.grammar for each in functions if isinstance(each, GrammarFunction)}
    return Toolset(tools, choice, parallel, grammars) if tools else None


def as_typed(choice: Any) -> Any:
    return {"type": choice} if isinstance(choice, str) else choice


def new_call_id() -> str:
    """Nine letters and digits suit every template."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
