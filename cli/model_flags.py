"""The flags of every command that runs a model. Take them as one parameter: `flags: ModelFlags`."""

from inspect import Parameter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mlcspec.engine.setup.options import EngineOptions

if TYPE_CHECKING:
    from mlcspec.engine.engine import Engine

_TYPES = {"PATH[,LIB]": list[str], "HOST...": list[str], "FILE": Path, "DIR": Path}  # by metavar


class ModelFlags(EngineOptions):
    @classmethod
    def parameters(cls) -> list[Parameter]:
        """A flag for each option. Typer passes its text on, and pydantic checks it."""
        found = []
        for name, field in cls.model_fields.items():
            kind: Any = _TYPES.get(field.title or "", str)
            default: Any = field.default if isinstance(field.default, str | float) else None
            flag = typer.Option(
                help=field.description, metavar=field.title, rich_help_panel="Model"
            )
            if field.is_required():
                default, flag = Parameter.empty, typer.Argument(help=field.description)
            annotation = Annotated[kind, flag]
            found.append(
                Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
            )
        return found

    def open(self, **changes: Any) -> "Engine":
        """`changes` replace some of the options."""
        from mlcspec.engine.engine import Engine

        if changes.get("prefix_cache_mode") == "disable":  # a measurement's choice, not the user's
            changes["prefix_cache_dir"] = None
        return Engine(**vars(self) | changes)
