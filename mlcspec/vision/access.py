"""Which images a request may name, and how many."""

import re
from dataclasses import dataclass
from pathlib import Path

from mlcspec.errors import MlcspecError

PORTS = {"http": 80, "https": 443}
_HOST = re.compile(r"(?:([a-z0-9_.-]+)|\[([0-9a-f:.]+)\])(?::(\d{1,5}))?")


@dataclass(frozen=True)
class MediaAccess:
    """By default, only what a request itself holds."""

    hosts: tuple[str, ...] = ()
    folder: Path | None = None
    most_images: int = 100

    def lists(self, scheme: str, host: str, port: int) -> bool:
        """A name alone does not open the machine's other services."""
        listed = {*map(host_and_port, self.hosts)}
        return (host, port) in listed or (port == PORTS[scheme] and (host, None) in listed)


def host_and_port(entry: str) -> tuple[str, int | None]:
    if not (found := _HOST.fullmatch(entry.lower())):
        raise MlcspecError(
            f"--allowed-media-domains has {entry!r}, which is not a host. Write each in full, "
            "as example.com or example.com:8080."
        )
    return found[1] or found[2], int(found[3]) if found[3] else None
