"""Models in Ollama's local store: a manifest for each name and tag, which lists blobs."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import BaseModel, Field, ValidationError

from mlcspec.errors import MlcspecError

PREFIX = "ollama:"

_PART = r"\w[\w.-]{0,79}"
_NAME = re.compile(
    rf"(((?P<host>\w[\w.:-]{{0,200}})/)?(?P<space>{_PART})/)?(?P<model>{_PART})(:(?P<tag>{_PART}))?",
    re.ASCII,
)
_USUAL = {"host": "registry.ollama.ai", "space": "library", "tag": "latest"}
_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")
_LAYER = "application/vnd.ollama.image."
_REFUSED = {
    "adapter": "has a LoRA adapter",
    "messages": "opens each conversation with MESSAGE lines",
    "tensor": "is stored as separate tensors and not as GGUF",
}
_LARGEST_TEXT = 2**22


class _Layer(BaseModel):
    mediaType: str = ""
    digest: Annotated[str, Field(pattern="^sha256[:-][0-9a-fA-F]{64}$")]

    @property
    def blob(self) -> str:
        return self.digest.replace(":", "-")


class _Manifest(BaseModel):
    config: _Layer | None = None
    layers: list[_Layer] | None = None


class _Config(BaseModel):
    renderer: str = ""


class ModelfileParameters(BaseModel):
    """A Modelfile's, without those that are about the machine."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = Field(None, alias="repeat_penalty")
    repeat_last_n: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    max_new_tokens: int | None = Field(None, alias="num_predict")
    stop: list[str] | None = None


Parsed = TypeVar("Parsed", bound=BaseModel)


@dataclass(frozen=True)
class OllamaModel:
    name: str  # with its prefix and tag
    blob: Path
    template: str  # in Go's language
    renderer: str  # Ollama's name for code that stands in for a template
    system: str
    parameters: ModelfileParameters
    projector: str | None = None  # the name of its mmproj's blob

    @classmethod
    def find(cls, text: str) -> "OllamaModel":
        name, relative = full_name(text)
        stated = os.environ.get("OLLAMA_MODELS")
        stores = [Path(os.path.expanduser(each)) for each in ([stated] if stated else _STORES)]
        for store in stores:
            if manifest := _in_any_case(store / "manifests", relative):
                return cls._read(name, manifest, store / "blobs")
        raise MlcspecError(
            f"{name} is not in Ollama's store ({' or '.join(map(str, stores))}). Run `ollama pull "
            f"{name.removeprefix(PREFIX)}`, or set OLLAMA_MODELS to a store that you may read."
        )

    @classmethod
    def _read(cls, name: str, path: Path, blobs: Path) -> "OllamaModel":
        advice = f"Run `ollama pull {name.removeprefix(PREFIX)}` again."

        def text(path: Path | None, absent: str = "") -> str:
            try:
                if path and path.stat().st_size > _LARGEST_TEXT:
                    raise MlcspecError(f"{path} of {name} is damaged: it is too long. {advice}")
                return path.read_text("utf-8", "replace") if path else absent
            except OSError as error:
                raise MlcspecError(f"Cannot read {path}: {error.strerror}. {advice}") from error

        def parsed(form: type[Parsed], path: Path | None) -> Parsed:
            try:
                return form.model_validate_json(text(path, "{}"))
            except ValidationError as error:
                first = error.errors()[0]
                fault = " ".join([*map(str, first["loc"]), first["msg"]])
                raise MlcspecError(f"{path} of {name} is damaged ({fault}). {advice}") from error

        manifest = parsed(_Manifest, path)
        layers = {
            layer.mediaType.removeprefix(_LAYER): blobs / layer.blob
            for layer in manifest.layers or ()
        }
        for kind in sorted(_REFUSED.keys() & layers.keys()):
            raise MlcspecError(
                f"{name} {_REFUSED[kind]}, which is not supported. Give the model that it is "
                "made from."
            )
        if "model" not in layers:
            raise MlcspecError(f"{name} has no weights here, as cloud models do. Pull another tag.")
        if not os.path.isfile(layers["model"]):
            raise MlcspecError(f"{name} has lost its weights, {layers['model']}. {advice}")
        config = parsed(_Config, blobs / manifest.config.blob if manifest.config else None)
        template = text(layers.get("template") or layers.get("prompt"))
        system, parameters = (
            text(layers.get("system")),
            parsed(ModelfileParameters, layers.get("params")),
        )
        blob, projector = layers["model"].absolute(), layers.get("projector")
        rest = template, config.renderer, system, parameters, projector.name if projector else None
        return cls(name, blob, *rest)


def full_name(text: str) -> tuple[str, list[str]]:
    """One spelling for each model, and the way to its manifest."""
    if not (match := _NAME.fullmatch(text.removeprefix(PREFIX).lstrip("/"))):
        raise MlcspecError(f"{text} is not a model's name in Ollama. Write {PREFIX}NAME:TAG.")
    host, space, model, tag = (match[key] or _USUAL[key] for key in _NAME.groupindex)
    path = f"{host}/{space}/{model}".removeprefix("{host}/{space}/".format(**_USUAL))
    return f"{PREFIX}{path.removeprefix(_USUAL['host'] + '/')}:{tag}", [host, space, model, tag]


def _in_any_case(folder: Path, names: list[str]) -> Path | None:
    """Ollama's names ignore it."""
    for name in names:
        try:
            found = [each for each in os.listdir(folder) if each.lower() == name.lower()]
        except OSError:
            return None
        if not found:
            return None
        folder /= name if name in found else found[0]
    return folder
