"""Turns a function into a command, with shared groups of flags and MLC-LLM's extra ones."""

import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperCommand

from mlcspec.cli.foreign_flags import foreign_flag_advice
from mlcspec.cli.mlc_flags import UNUSED_FLAGS
from mlcspec.cli.model_flags import ModelFlags
from mlcspec.cli.service_flags import Service
from mlcspec.cli.terminal import expanded
from mlcspec.errors import MlcspecError

_LIST_FLAGS = {
    "--additional-models": "a draft model",
    "--served-model-name": "a name",
    "--allowed-media-domains": "a host",
}
_GROUPS: dict[type, Callable[..., Any]] = {ModelFlags: ModelFlags, Service: Service.read}


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Typer wants the flag before each of its values; MLC-LLM and vLLM take `--flag A B`."""
        spelled_out, listing = [], None
        for argument in args:
            if argument.startswith("-"):
                listing = argument if argument in _LIST_FLAGS else None
            if argument not in _LIST_FLAGS:
                spelled_out.append(f"{listing}={argument}" if listing else argument)
        names = [argument.partition("=")[0] for argument in args]
        if names.count("--lora") + names.count("--lora-adapter") > 1:
            raise typer.BadParameter("give one adapter.", ctx, param_hint="--lora")
        for flag, value in _LIST_FLAGS.items():
            if flag in args and not any(argument.startswith(flag) for argument in spelled_out):
                raise typer.BadParameter(f"give {value} after it.", ctx, param_hint=flag)
        known = {name for parameter in self.get_params(ctx) for name in parameter.opts}
        if "--overrides" in known:
            for name in names:
                if name not in known and (advice := foreign_flag_advice(name)):
                    raise MlcspecError(f"There is no flag {name}. Use {advice}.")
        return super().parse_args(ctx, spelled_out)


def add_command(
    app: typer.Typer, function: Callable[..., None], without: Collection[str] = ()
) -> None:
    """A parameter of a type in _GROUPS stands for all of its flags, but for those in `without`."""
    own = inspect.signature(function).parameters.values()
    group = next((parameter for parameter in own if parameter.annotation in _GROUPS), None)
    grouped = [p for p in group.annotation.parameters() if p.name not in without] if group else []
    parameters = grouped + [parameter for parameter in own if parameter is not group]
    unused = UNUSED_FLAGS.get(function.__name__, [])
    parameters += [flag.parameter() for flag in unused]

    def command(**values: Any) -> None:
        values = {
            name: expanded(value) if isinstance(value, Path) else value
            for name, value in values.items()
        }
        for flag in unused:
            flag.answer(values.pop(flag.name))
        if group:
            make = _GROUPS[group.annotation]
            values[group.name] = make(**{p.name: values.pop(p.name) for p in grouped})
        function(**values)

    vars(command)["__signature__"] = inspect.Signature(
        [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    )
    app.command(function.__name__, cls=_Command, help=inspect.getdoc(function))(command)
