"""What `serve` and `pull` are asked for: by flags, or else the environment, or a config file.

Take it as one parameter: `service: Service`.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import Field
from pydantic.fields import FieldInfo

from mlcspec import log
from mlcspec.cli.config_file import ConfigFile, Keys
from mlcspec.cli.foreign_flags import foreign_flag_advice
from mlcspec.cli.server_options import ServerOptions
from mlcspec.cli.terminal import expanded
from mlcspec.engine.setup.options import EngineOptions
from mlcspec.engine.setup.overrides import Overrides, unknown_key
from mlcspec.errors import MlcspecError

_REPEATED = ("model", "served_model_name", "additional_models", "api_key", "allowed_media_domains")
_OF_ONE_MODEL = ("served_model_name", "additional_models", "model_lib", "lora", "conv_template")
_PATHS = ("model_lib", "embedding_model_lib", "prefix_cache_dir", "calibration")
_PATHS_OR_IDS = ("model", "embedding_model", "lora")
_MEANT = {"name": "served_model_name", "names": "served_model_name", "draft": "additional_models"}


class ServedOptions(EngineOptions):
    served_model_name: tuple[str, ...] = Field(
        (), description="The names that requests give. Default: the model's.", title="NAME..."
    )


@dataclass(frozen=True)
class ServedChoice:
    options: EngineOptions
    names: tuple[str, ...] = ()
    as_written: str = ""  # in the config file, where that is a path from the file's folder


@dataclass(frozen=True)
class _Setting:
    value: Any  # checked
    place: Callable[[], str] | None  # None: a flag, which its errors name
    as_written: str = ""


_Layer = dict[str, _Setting]
_FIELDS = ServedOptions.model_fields | ServerOptions.model_fields


@dataclass(frozen=True)
class Service:
    server: ServerOptions
    models: list[ServedChoice]

    @staticmethod
    def parameters() -> list[Parameter]:
        """None has a default of its own, so that what was not given can be told."""
        config = typer.Option(metavar="FILE", help="A TOML file of models and of these flags.")
        annotations: dict[str, Any] = {"config": Annotated[str | None, config]}
        for name, field in _FIELDS.items():
            kind: Any = list[str] if name in _REPEATED else str
            default = field.default if isinstance(field.default, str | int | float) else None
            flag = typer.Option(
                f"--{name.replace('_', '-')}",
                help=field.description,
                metavar=field.title,
                show_default=str(default) if default else False,
                rich_help_panel="Server" if name in ServerOptions.model_fields else "Model",
            )
            if name == "model":
                flag = typer.Argument(help=f"One or more. {field.description}", metavar="MODEL...")
            annotations[name] = Annotated[(bool if default is False else kind) | None, flag]
        return [
            Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            for name, annotation in annotations.items()
        ]

    @staticmethod
    def read(config: str | None = None, **flags: Any) -> "Service":
        flagged = {k: _checked(k, v, None) for k, v in flags.items() if v not in (None, False, [])}
        given = _merged(dict(_environment(without=flagged.keys() - {"overrides"})), flagged)
        path = config or os.environ.get("MLCSPEC_CONFIG")
        shared, tables = _in_file(ConfigFile.read(expanded(Path(path)))) if path else ({}, [])
        server = ServerOptions(**_values(_merged(shared, given), ServerOptions.model_fields))
        log.configure(server.log_level, server.log_format)
        models = _models(shared, tables, given)
        if server.embedding_model:
            library, device = server.embedding_model_lib, models[0].options.device
            embedder = EngineOptions(model=server.embedding_model, model_lib=library, device=device)
            models.append(ServedChoice(embedder))
        elif server.embedding_model_lib:
            raise MlcspecError("--embedding-model-lib needs --embedding-model. Give both or none.")
        return Service(server, models)


def _models(shared: _Layer, tables: list[_Layer], given: _Layer) -> list[ServedChoice]:
    """Those of the file's tables, and then those that have no table."""
    common = _merged(shared, given)
    named = common.get("model", _Setting([], None))
    loose = [{"model": _Setting([each], named.place, named.as_written)} for each in named.value]
    if not (owners := loose or tables):
        raise MlcspecError("Give a model, or a --config file that has one under [[models]].")
    for key in _OF_ONE_MODEL:
        if key in common and len(owners) > 1:
            with _blaming(common[key].place):
                raise MlcspecError(
                    f"--{key.replace('_', '-')} is for one model, and there are {len(owners)}. "
                    "Put it in that model's [[models]] table, in a --config file."
                )
    models, taken = [], set[str]()
    for table in (*tables, *loose):
        is_owner = any(table is each for each in owners)
        own = {"model"} if is_owner else {"model", *_OF_ONE_MODEL}
        below, above = ({k: v for k, v in each.items() if k not in own} for each in (shared, given))
        settings, model = _merged(_merged(below, table), above), table["model"]
        values = _values(settings, EngineOptions.model_fields) | {"model": model.value[0]}
        naming = settings.get("served_model_name", _Setting((), model.place))
        with _blaming(settings.get("prefix_cache_dir", model).place):  # all else has been checked
            models.append(ServedChoice(EngineOptions(**values), naming.value, model.as_written))
        names = set(naming.value or [model.as_written or values["model"]])
        with _blaming(naming.place):
            if twice := taken & names:
                raise MlcspecError(
                    f"Two models are called {min(twice)}. Give one another served_model_name."
                )
        taken |= names
    return models


def _environment(without: set[str]) -> Iterator[tuple[str, _Setting]]:
    for key in (key for key in _FIELDS if key not in without):
        variable = f"MLCSPEC_{key.upper()}"
        text = os.environ.get(variable, "")
        # Kubernetes sets MLCSPEC_PORT like this in every pod, if a service is called mlcspec.
        if text and not (key == "port" and text.startswith("tcp://")):
            value = text if key == "api_key" else text.strip()
            yield key, _checked(key, value, partial(str, variable))


def _in_file(file: ConfigFile) -> tuple[_Layer, list[_Layer]]:
    """What stands at its top, and each model's table."""
    top = dict(file.table)
    tables = top.pop("models", [])
    if not (isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
        with _blaming(partial(file.place, ("models",))):
            raise MlcspecError("Start each model's table with the line [[models]].")
    shared = _table(file, (), top)
    layers = [_table(file, ("models", index), table) for index, table in enumerate(tables)]
    for index, layer in enumerate(layers):
        if "model" not in layer or len(layer["model"].value) != 1:
            with _blaming(partial(file.place, ("models", index))):
                raise MlcspecError('This table needs one model, as in model = "org/repo".')
    return shared, layers


def _table(file: ConfigFile, path: Keys, table: dict[str, Any]) -> _Layer:
    layer: _Layer = {}
    for spelling, value in table.items():
        key, place = spelling.replace("-", "_"), partial(file.place, (*path, spelling))
        if key == "overrides" and isinstance(value, dict):
            parts = [(partial(file.place, (*path, spelling, k)), {k: v}) for k, v in value.items()]
            for its_place, part in parts:
                layer = _merged(layer, {key: _checked(key, part, its_place)})
            continue
        with _blaming(place):
            _check_key(key, is_top=not path)
            if key in layer:
                raise MlcspecError("It is set twice, with - and with _. Keep one.")
            text = _as_flag(key, value)
        folder = file.path.absolute().parent
        if key == "allowed_local_media_path" and text:  # its check is that it exists
            text = str(folder / expanded(Path(str(text))))
        layer[key] = _from_folder(folder, key, _checked(key, text, place))
    return layer


def _check_key(key: str, is_top: bool) -> None:
    known = _FIELDS if is_top else ServedOptions.model_fields
    if key in known:
        return
    if key in _FIELDS:
        raise MlcspecError("It is the whole server's. Move it above the first [[models]].")
    if advice := _MEANT.get(key) or foreign_flag_advice(f"--{key.replace('_', '-')}"):
        advice = advice.removeprefix("--").replace(' "', ' = "')
        raise MlcspecError(f"There is no such key. Use {advice}.")
    raise unknown_key(key, "a key of this file", known)


def _as_flag(key: str, value: Any) -> str | list[str]:
    """What the command line would have given, so that one check serves both."""
    entries = value if isinstance(value, list) else [value]
    if key == "model" and any(isinstance(each, dict) for each in entries):
        raise MlcspecError("Start each model's table with the line [[models]].")
    # Taken as text, either of these would make an API key that anyone could guess.
    if isinstance(value, bool) and _FIELDS[key].annotation is not bool:
        raise MlcspecError("It is not a switch. Give it a value, or leave it out.")
    if any(re.search(r"\$\{\w+\}|^\$[A-Z_]+$", str(each)) for each in entries):
        raise MlcspecError(f"The file takes no variables. Set MLCSPEC_{key.upper()} instead.")
    if isinstance(value, list) and (key in _REPEATED or _FIELDS[key].title == "LIST"):
        if all(isinstance(each, str) for each in value):
            return value
        raise MlcspecError('Put each entry of the list in quotes, as in ["a", "b"].')
    if isinstance(value, str | int | float):
        return str(value)
    raise MlcspecError("It takes one value: text in quotes, a number, true or false.")


def _from_folder(folder: Path, key: str, setting: _Setting) -> _Setting:
    """A path in the file starts from the file's folder, wherever the server is started."""

    def located(name: str, may_be_id: bool = False) -> str:
        is_beside = name.startswith(".") or os.path.exists(folder / name.partition("/")[0])
        is_path = not name.startswith("~") and (is_beside or not may_be_id)
        return os.path.normpath(folder / name) if name and is_path else name

    value, as_written = setting.value, ""
    if key == "model":
        value = tuple(located(name, may_be_id=True) for name in value)
        as_written = setting.value[0] if len(value) == 1 and value != setting.value else ""
    elif key == "additional_models":
        value = [(located(name, may_be_id=True), lib and located(lib)) for name, lib in value]
    elif key in (*_PATHS, *_PATHS_OR_IDS) and value != "none":
        value = located(value, may_be_id=key in _PATHS_OR_IDS)
    return _Setting(value, setting.place, as_written)


def _checked(key: str, value: Any, place: Callable[[], str] | None) -> _Setting:
    with _blaming(place):
        if key in ("model", "served_model_name"):
            names = re.split(r"\s*\n\s*", value.strip()) if isinstance(value, str) else value
            if not (names and all(map(str.strip, names))):
                raise MlcspecError("A model's name is empty. Give one, or leave this out.")
            return _Setting(tuple(names), place)
        if key in ServerOptions.model_fields:
            return _Setting(getattr(ServerOptions(**{key: value}), key), place)
        if key in ("model_lib", "prefix_cache_dir") and value.startswith("~"):
            value = str(expanded(Path(value)))
        value = getattr(ServedOptions(model="any", **{key: value}), key)
        if value:  # an empty one leaves the choice to the engine
            _check_known(key, value)
        return _Setting(value, place)


def _check_known(key: str, value: Any) -> None:
    """A model may load days after the start, and a slip in these should not wait for that."""
    if key == "quantization":
        from mlcspec.artifact.layout import find_quantization

        find_quantization(value)
    elif key == "conv_template":
        from mlcspec import templates

        templates.named(value)
    elif key == "device" and value not in ("auto", "cpu"):
        from mlcspec.runtime.discovery import GPUS, open_device

        if value.partition(":")[0] not in GPUS:
            open_device(value)


def _merged(below: _Layer, above: _Layer) -> _Layer:
    """Overrides are merged key by key."""
    merged = below | above
    if "overrides" in below and "overrides" in above:
        lower, upper = (
            each["overrides"].value.model_dump(exclude_none=True) for each in (below, above)
        )
        merged["overrides"] = _Setting(Overrides(**lower | upper), above["overrides"].place)
    return merged


def _values(layer: _Layer, keys: dict[str, FieldInfo]) -> dict[str, Any]:
    return {key: setting.value for key, setting in layer.items() if key in keys}


@contextmanager
def _blaming(place: Callable[[], str] | None) -> Iterator[None]:
    try:
        yield
    except MlcspecError as error:
        raise MlcspecError(f"{place()}: {error}" if place else error) from None
