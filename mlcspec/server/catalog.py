"""The models that a server was given, and their names. A request can reach no others."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mlcspec.engine.setup.options import EngineOptions
from mlcspec.errors import MlcspecError, UnknownModelError
from mlcspec.loaders.lora.adapted import find_model, find_without_hub
from mlcspec.log import logger

_MOST_NOTED = 256


@dataclass(frozen=True)
class Entry:
    options: EngineOptions
    names: tuple[str, ...]  # replies, the log and the metrics give the first
    as_typed: str | None = None  # also answered to, if the user chose no names

    @property
    def name(self) -> str:
        return self.names[0]

    @staticmethod
    def of(options: EngineOptions, names: Sequence[str] = (), as_typed: str = "") -> "Entry":
        """With no `names`, the model is called what every command calls it."""
        if names:
            return Entry(options, tuple(dict.fromkeys(names)))
        try:
            name = as_typed or find_model(options.model, options.lora, find_without_hub).name
        except (MlcspecError, OSError):  # loading it will say why
            name = options.model
        return Entry(options, (name.encode(errors="replace").decode(),), as_typed or options.model)


class Catalog:
    def __init__(self, entries: Sequence[Entry]) -> None:
        self._entries, self._noted = entries, set[str]()
        self._by_name: dict[str, Entry] = {}
        for entry in entries:
            for name in entry.names:
                if self._by_name.setdefault(name, entry) is not entry:
                    raise MlcspecError(
                        f"Two models are called {name}. Give one another served_model_name."
                    )
        self._spellings = {each.as_typed: each for each in reversed(entries)} | self._by_name

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def find(self, name: str | None) -> Entry:
        """A request that names no model gets the first."""
        first = self._entries[0]
        if entry := self._spellings.get(name) if name else first:
            return entry
        shown = f"{name!a:.100}"
        if len(self) > 1:
            raise UnknownModelError(
                f"The model {shown} does not exist. This server has {', '.join(self._by_name)}.",
                "model",
            )
        if len(self._noted) < _MOST_NOTED and shown not in self._noted:
            self._noted.add(shown)
            logger.info(f"Requests for the model {shown} are answered by {first.name}.")
        return first
