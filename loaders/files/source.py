"""Where a checkpoint lives: a folder, a GGUF file, Ollama's store or the Hugging Face hub."""

import hashlib
import json
import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlcspec.errors import MlcspecError
from mlcspec.loaders.files.address import Address, HubError
from mlcspec.loaders.gguf import naming, ollama
from mlcspec.loaders.gguf.ollama import OllamaModel

if TYPE_CHECKING:
    from mlcspec.loaders.gguf.presented import Presented

CONFIG_NAMES = ("config.json", "mlc-chat-config.json")
SUPPORTED_WEIGHTS = "Use the model's original float weights, in safetensors or PyTorch files."
ADAPTER_CONFIG = "adapter_config.json"
_MODEL_SUFFIXES = (".json", ".safetensors", ".bin", ".pt", ".model", ".jinja", ".txt")
# Where one of these lies beside GGUF files, it is the model.
_OTHER_WEIGHTS = re.compile(
    r"[^/]*\.safetensors|((pytorch|adapter)_model|medusa_lm_head|mlc-chat-config).*"
)
_NESTED = ("additional_chat_templates/*", "[0-9]*_*/*")  # and sentence-transformers' modules
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class Source:
    name: str  # as the user knows it: the folder's path, or the hub id
    folder: Path | None  # None while on the hub
    revision: str | None = None  # the commit, for a hub id. Every file comes from it
    hub_files: Mapping[str, str] = field(default_factory=dict)  # each with its contents' hash
    gguf_parts: tuple[str, ...] = ()  # if it is in GGUF files. No others then count
    ollama: OllamaModel | None = None

    @classmethod
    def find(cls, name: "str | Path | Source") -> "Source":
        """A folder, its config file, a GGUF file, ollama:NAME, or else a hub id or address.

        For a user's name of a model, call `find_model`, which heeds adapters.
        """
        return name if isinstance(name, Source) else cls._named(str(name))

    @classmethod
    def without_network(cls, name: str) -> "Source | None":
        """What is on this machine under that name, or what the hub's cache has of a hub id."""
        if os.path.exists(name) or name.startswith(ollama.PREFIX):
            with suppress(MlcspecError):
                return cls._named(name)
            return None
        address = Address.from_id(name)
        return cls._in_hub_cache(address) if address else None

    @classmethod
    def _named(cls, text: str) -> "Source":
        if text.startswith(ollama.PREFIX) and not os.path.exists(text):
            model = OllamaModel.find(text)
            return cls(model.name, model.blob.parent, gguf_parts=(model.blob.name,), ollama=model)
        if not os.path.isdir(text) and (address := Address.from_link(text)):
            return cls._on_hub(address)
        path = Path(os.path.expanduser(text))
        if os.path.isdir(path):  # unlike Path.is_dir, false for a name that cannot be looked up
            return cls._folder(path)
        if os.path.isfile(path):
            if naming.is_gguf(path.name) or _start_of(path).startswith(naming.MAGIC):
                return cls._gguf_file(path)
            if path.name not in CONFIG_NAMES:
                raise MlcspecError(f"{path} is a file. Give the model's folder, {path.parent}.")
            return cls(str(path.parent), path.parent.absolute())
        advice = (
            "Give a model's folder, a GGUF file, or a hub id such as "
            "HuggingFaceTB/SmolLM2-135M-Instruct."
        )
        if (address := Address.from_id(text)) and path.name not in CONFIG_NAMES:
            if not (os.path.isdir(Path(address.repo).parent) or naming.is_gguf(address.repo)):
                return cls._on_hub(address)
            advice = f"Check the spelling; if it is a hub id, write HF://{path}."
        raise MlcspecError(f"{path} does not exist. {advice}")

    @classmethod
    def _folder(cls, path: Path) -> "Source":
        source = cls(str(path), path.absolute())
        if not _holds_only_gguf(names := source.names()):
            return source
        if len(models := naming.models_in(names)) > 1:
            raise MlcspecError(f"{path} holds several models: {', '.join(models)}. Give one file.")
        return cls._gguf_file(path / models[0])

    @classmethod
    def _gguf_file(cls, path: Path) -> "Source":
        parts = naming.parts_of(path.name)
        return cls(str(path.with_name(parts[0])), path.parent.absolute(), gguf_parts=parts)

    @classmethod
    def _on_hub(cls, address: Address) -> "Source":
        from mlcspec.loaders.files import hub  # slow to import, and a folder does not need it

        try:
            commit, files = hub.list_files(address)
        except HubError:
            if cached := cls._in_hub_cache(address):
                return cached
            raise
        source = cls(str(address), None, commit, files)
        if address.tag or _holds_only_gguf(files):
            return replace(source, gguf_parts=naming.choose(files, address.tag, address.repo))
        return source

    @classmethod
    def _cached_gguf(cls, address: Address) -> "Source | None":
        from mlcspec.loaders.files import hub

        if folder := hub.cached_snapshot(address):
            names = [str(path.relative_to(folder)) for path in folder.rglob("*")]
            with suppress(MlcspecError):
                if address.tag or _holds_only_gguf(names):
                    parts = naming.choose(names, address.tag, address.repo)
                    return cls(str(address), folder, folder.name, gguf_parts=parts)
        return None

    @classmethod
    def _in_hub_cache(cls, address: Address) -> "Source | None":
        from mlcspec.loaders.files import hub

        if (gguf := cls._cached_gguf(address)) or address.tag:
            return gguf
        configs = (hub.cached(address, name) for name in (*CONFIG_NAMES, ADAPTER_CONFIG))
        config = next(filter(None, configs), None)
        return cls(str(address), config.parent, revision=config.parent.name) if config else None

    @property
    def place(self) -> str | Path:
        """The same however the source was named."""
        if self.revision or self.ollama:
            return self.name
        path = Path(self.name)  # a GGUF file may be a link, whose name says where the parts are
        return path.parent.resolve() / path.name if self.gguf_parts else path.resolve()

    @cached_property
    def gguf(self) -> "Presented | None":
        """This fetches the files and reads their headers, which a start from the cache spares."""
        if not self.gguf_parts:
            return None
        from mlcspec.loaders.gguf.presented import Presented

        if missing := sorted(set(self.gguf_parts) - self.names()):
            raise MlcspecError(
                f"{self.name} is split into {len(self.gguf_parts)} files, and {missing[0]} is "
                f"missing. {self.advice_if_incomplete}"
            )
        return Presented.open(self.name, self.gguf_parts, self.file, self.ollama)

    @cached_property
    def mmproj(self) -> str | None:
        """The name of the file that has a GGUF model's vision tower."""
        if self.ollama or not self.gguf_parts:
            return self.ollama.projector if self.ollama else None
        beside = [path.name for path in self.folder.glob("*")] if self.folder else self.hub_files
        return naming.mmproj_for(self.gguf_parts[0], beside)

    @property
    def is_offline(self) -> bool:
        """The hub did not answer, so this is whatever its cache has."""
        return bool(self.folder and self.revision)

    @property
    def advice_if_incomplete(self) -> str:
        if self.is_offline:
            return "The hub cannot be reached and the cached copy is incomplete: check the network."
        return "Download the model again."

    def names(self) -> frozenset[str]:
        """The files that it has, fetched or not."""
        if self.gguf_parts:
            return frozenset(
                name
                for name in filter(None, (*self.gguf_parts, self.mmproj))
                if name in self.hub_files or (self.folder and os.path.isfile(self.folder / name))
            )
        if self.folder is None:
            return frozenset(self.hub_files)
        try:
            nested = (path for pattern in _NESTED for path in self.folder.glob(pattern))
            paths = [*self.folder.iterdir(), *nested]
            return frozenset(str(path.relative_to(self.folder)) for path in paths if path.is_file())
        except OSError as error:
            raise MlcspecError(f"Cannot read {self.name}: {error.strerror}.") from error

    def at_hand(self, name: str) -> Path | None:
        """The file, if it is already on this machine."""
        if self.folder:
            return self.folder / name if name in self.names() else None
        from mlcspec.loaders.files import hub

        pinned = Address(self._address.repo, self.revision)
        return hub.cached(pinned, name) if name in self.names() else None

    def file(self, name: str) -> Path | None:
        """The file, fetched if need be; None if the source has no such file."""
        if self.revision and self.folder is None and name in self.names():
            from mlcspec.loaders.files import hub

            path: Path | None = hub.download(self._address, self.revision, name)
        else:
            path = self.at_hand(name)
        if path:
            _check_readable(path)
        return path

    def json(self, name: str) -> dict[str, Any] | None:
        if self.gguf:
            return self.gguf.json(name)
        if (path := self.file(name)) is None:
            return None
        try:
            value = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise MlcspecError(
                f"{path} is not valid JSON ({error}). Correct it, or download it again."
            ) from error
        if not isinstance(value, dict):
            raise MlcspecError(f"{path} must hold one JSON object, in braces.")
        return value

    def fingerprint(self) -> str:
        """Changes when the model's files do."""
        state: list[object] = [self.place]
        if model := self.ollama:
            state += model.template, model.renderer, model.system, model.parameters
        suffixes = "" if self.gguf_parts else _MODEL_SUFFIXES  # Ollama's blobs have none
        for name in sorted(name for name in self.names() if name.endswith(suffixes)):
            if self.folder:
                stat = (self.folder / name).stat()
                state.append((name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
            else:
                state.append((name, self.hub_files[name]))
        return hashlib.sha256(ascii(state).encode()).hexdigest()[:16]

    @property
    def _address(self) -> Address:
        repo, _, revision = self.name.partition(":")[0].partition("@")
        return Address(repo, revision or None)


def _holds_only_gguf(names: Collection[str]) -> bool:
    return any(map(naming.is_gguf, names)) and not any(map(_OTHER_WEIGHTS.fullmatch, names))


def _start_of(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(len(_LFS_POINTER))
    except OSError as error:
        raise MlcspecError(f"Cannot read {path}: {error.strerror}.") from error


def _check_readable(path: Path) -> None:
    if _start_of(path) == _LFS_POINTER:
        raise MlcspecError(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder."
        )
