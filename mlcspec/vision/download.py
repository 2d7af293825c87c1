"""Fetches an image from a listed host."""

import socket
import threading
import time
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from string import punctuation
from urllib.parse import SplitResult, quote, urljoin, urlsplit

from mlcspec.errors import ImageError
from mlcspec.vision.access import PORTS, MediaAccess
from mlcspec.vision.decoding import MOST_BYTES, check_bytes

_MOST_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"User-Agent": "mlcspec", "Accept": "image/png,image/jpeg,image/webp,image/gif"}
_TOO_SLOW = "took too long to fetch. Send it as a data: address."


def download(url: str, access: MediaAccess, deadline: float) -> bytes:
    """The host that is checked is the one that is connected to: nothing parses it again."""
    try:
        for redirects in range(_MOST_REDIRECTS + 1):
            parts = urlsplit(url)
            host, port = _listed(parts, access, "is redirected to" if redirects else "is at")
            reply = _get(parts, host, port, deadline)
            if isinstance(reply, bytes):
                return reply
            url = urljoin(url, reply)
    except ImageError:
        raise
    except (OSError, HTTPException, ValueError) as error:
        failure = f"could not be fetched ({error!s:.100}). Check its address."
        raise ImageError(_TOO_SLOW if time.monotonic() >= deadline else failure) from None
    raise ImageError(f"is redirected over {_MOST_REDIRECTS} times. Give its final address.")


def _listed(parts: SplitResult, access: MediaAccess, verb: str) -> tuple[str, int]:
    if parts.scheme not in PORTS or not (host := parts.hostname):
        raise ImageError(f"{verb} an address that is not on the web. Send it as a data: address.")
    if not access.lists(parts.scheme, host, port := parts.port or PORTS[parts.scheme]):
        raise ImageError(
            f"{verb} {parts.netloc.rpartition('@')[2]!a:.100}, which is not listed. Send it as a "
            "data: address, or list that host in --allowed-media-domains."
        )
    return host, port


def _get(parts: SplitResult, host: str, port: int, deadline: float) -> bytes | str:
    """The file, or where it has moved to."""
    if (left_s := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    target = quote(f"{parts.path or '/'}?{parts.query}".removesuffix("?"), safe=punctuation)
    kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
    with closing(kind(host, port, timeout=left_s)) as connection:
        connection.request("GET", target, headers=_HEADERS)
        # A socket's timeout is for each read, so a host could send a byte at a time for ever.
        timer = threading.Timer(deadline - time.monotonic(), _hang_up, [connection.sock])
        timer.start()
        try:
            with connection.getresponse() as response:
                if response.status in _REDIRECTS and (moved := response.getheader("Location")):
                    return moved
                if response.status != 200:
                    raise HTTPException(f"status {response.status}")
                check_bytes(response.length or 0)
                data = response.read(MOST_BYTES + 1)
        finally:
            timer.cancel()
    if time.monotonic() >= deadline:  # what came may be only a part
        raise TimeoutError
    return data


def _hang_up(connected: socket.socket) -> None:
    with suppress(OSError):
        connected.shutdown(socket.SHUT_RDWR)
