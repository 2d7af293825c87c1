"""The server's socket, taken before the model loads so that a port in use is reported at once."""

import errno
import socket
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Any

from mlcspec.errors import MlcspecError


def reserve(host: str, port: int) -> socket.socket:
    """Bound, and not listening yet."""
    family, kind, protocol, _, address = _resolve(host, port)
    reserved = socket.socket(family, kind, protocol)
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        reserved.bind(address)
    except OSError as error:
        reserved.close()
        raise _explained(error, host, port) from None
    return reserved


def listen(reserved: socket.socket) -> None:
    """Two servers that start together can reserve one port. The slower one finds out here."""
    try:
        reserved.listen(socket.SOMAXCONN)
    except OSError as error:
        raise _explained(error, *reserved.getsockname()[:2]) from None


def is_loopback(host: str) -> bool:
    return ip_of(_resolve(host, 0)[-1][0]).is_loopback


def ip_of(text: str) -> IPv4Address | IPv6Address:
    """An IPv6 socket writes IPv4 addresses in a form of its own, which this undoes."""
    address = ip_address(text)
    return (isinstance(address, IPv6Address) and address.ipv4_mapped) or address


def url(bound: socket.socket) -> str:
    host, port = bound.getsockname()[:2]
    return f"http://[{host}]:{port}" if bound.family == socket.AF_INET6 else f"http://{host}:{port}"


def _resolve(host: str, port: int) -> tuple[Any, ...]:
    try:
        return socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (socket.gaierror, UnicodeError):
        raise MlcspecError(f"--host {host} is not an address. Try 127.0.0.1 or 0.0.0.0.") from None


def _explained(error: OSError, host: str, port: int) -> MlcspecError:
    return MlcspecError(
        f"Port {port} is in use. Stop what is using it, or choose another with --port."
        if error.errno == errno.EADDRINUSE
        else f"Cannot listen on {host}:{port}: {error.strerror}. Change --host or --port."
    )
