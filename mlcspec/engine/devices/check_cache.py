"""What was found by running a library on a device, kept so that it is found only once."""

from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import TypeAdapter, ValidationError

from mlcspec.errors import MlcspecError
from mlcspec.host.cpu import host_features
from mlcspec.host.files import cache_dir, replacing
from mlcspec.runtime.device import Device
from mlcspec.runtime.fingerprint import fingerprint

Value = TypeVar("Value")


class CheckCache(Generic[Value]):
    """One that is missing, damaged or cannot be written is only found again."""

    def __init__(self, kind: type[Value], device: Device, library: Path, *conditions: str) -> None:
        # Machines may share a cache, and a fault or a timing is of one processor.
        machine = device.label, device.name, device.driver, sorted(host_features())
        key = fingerprint(device, library, (), {}, machine, conditions)
        name = f"{kind.__name__.lower()}-{device.kind}-{key[:16]}.json"
        self._path, self._json = cache_dir() / "findings" / name, TypeAdapter(kind)

    def recall(self) -> Value | None:
        with suppress(OSError, ValidationError):
            return self._json.validate_json(self._path.read_bytes())
        return None

    def keep(self, value: Value) -> None:
        with suppress(MlcspecError), replacing(self._path) as temporary:
            temporary.write_bytes(self._json.dump_json(value))
