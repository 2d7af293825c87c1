"""The server's socket, taken before the model loads so that a port in use is reported at once."""

import errno
import socket

from mlcspec.errors import MlcspecError


def reserve(host: str, port: int) -> socket.socket:
    """Bound but not listening: connections are refused until the server is ready."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
    except (socket.gaierror, UnicodeError):
        raise MlcspecError(f"--host {host} is not an address. Try 127.0.0.1 or 0.0.0.0.") from None
    reserved = socket.socket(family, kind, protocol)
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        reserved.bind(address)
    except OSError as error:
        reserved.close()
        if error.errno == errno.EADDRINUSE:
            message = (
                f"Port {port} is in use. Stop what is using it, or choose another with --port."
            )
        else:
            message = f"Cannot listen on {host}:{port}: {error.strerror}. Change --host or --port."
        raise MlcspecError(message) from None
    return reserved


def url(bound: socket.socket) -> str:
    host, port = bound.getsockname()[:2]
    return f"http://[{host}]:{port}" if bound.family == socket.AF_INET6 else f"http://{host}:{port}"
