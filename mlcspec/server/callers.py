"""Who is calling. What the engine remembers of a text serves only the caller who sent it."""

import hashlib
import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

from starlette.datastructures import Headers
from starlette.types import Scope

from mlcspec.api.job import Job
from mlcspec.host.sockets import socket_owner
from mlcspec.log import logger
from mlcspec.server.address import ip_of
from mlcspec.server.guards import presented_key


@dataclass
class Peer:
    """The other end of one connection. Both addresses are as the socket module gives them."""

    theirs: tuple[Any, ...]
    ours: tuple[Any, ...]

    @cached_property
    def identity(self) -> tuple[str, int | str | None]:
        """Its address and, on this machine, its user. No header has a say in either."""
        address, own = ip_of(self.theirs[0]), ip_of(self.ours[0])
        interface = self.theirs[3] if address.version == 6 else 0
        user = socket_owner((address, self.theirs[1]), (own, self.ours[1]), interface)
        # The system picks one of these for a local client, by the name that it connects to.
        is_default = str(address) in ("127.0.0.1", "::1") if address.is_loopback else address == own
        if user is None and (is_default or address.is_loopback):
            _note_unknown_user()
            return "localhost", secrets.token_hex()
        return "localhost" if is_default else str(address), user


def salt_for(scope: Scope, keys: Sequence[str], cache_salt: str | None = None) -> str:
    """One that is this caller's alone, and the same after a restart."""
    headers = Headers(scope=scope)
    # A proxy's clients all have its identity. The header divides that one, and reaches no other.
    forwarded_for = headers.getlist("x-forwarded-for")
    caller = (scope["state"]["peer"].identity, forwarded_for, presented_key(headers, keys))
    return hashlib.sha256(json.dumps([caller, cache_salt]).encode()).hexdigest()


def salted(job: Job, scope: Scope, keys: Sequence[str]) -> Job:
    salt = salt_for(scope, keys, job.sampling.cache_salt)
    return replace(job, sampling=replace(job.sampling, cache_salt=salt))


@cache
def _note_unknown_user() -> None:
    logger.warning(
        "The system does not say which user a local client belongs to, so its cached prompts "
        "serve only the connection that sent them."
    )
