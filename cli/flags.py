"""Turns a function into a command, with shared groups of flags and MLC-LLM's extra ones."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import typer
from typer.core import TyperCommand

from mlcspec.cli.mlc_flags import UNUSED_FLAGS

_LIST_FLAG = "--additional-models"


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Typer wants the flag before each of its values; MLC-LLM takes `--flag A B`."""
        spelled_out, in_list = [], False
        for argument in args:
            if argument.startswith("-"):
                in_list = argument == _LIST_FLAG
            if argument != _LIST_FLAG:
                spelled_out.append(f"{_LIST_FLAG}={argument}" if in_list else argument)
        if _LIST_FLAG in args and not any(a.startswith(_LIST_FLAG) for a in spelled_out):
            raise typer.BadParameter("give a draft model after it.", ctx, param_hint=_LIST_FLAG)
        return super().parse_args(ctx, spelled_out)


def add_command(app: typer.Typer, function: Callable[..., None]) -> None:
    """A parameter whose type is a dataclass stands for that class's fields, each one a flag."""
    groups: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(function).parameters.items():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            parameters += inspect.signature(groups[name]).parameters.values()
        else:
            parameters.append(parameter)
    unused = UNUSED_FLAGS.get(function.__name__, [])
    parameters += [flag.parameter() for flag in unused]

    def command(**values: Any) -> None:
        for flag in unused:
            flag.answer(values.pop(flag.name))
        for name, group in groups.items():
            values[name] = group(**{f.name: values.pop(f.name) for f in dataclasses.fields(group)})
        function(**values)

    vars(command)["__signature__"] = inspect.Signature(
        [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    )
    app.command(function.__name__, cls=_Command, help=inspect.getdoc(function))(command)
