"""Images as files and as the parts of a message, and a host on 127.0.0.1 that serves some."""

import base64
import io
import struct
import threading
import zlib
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from PIL import Image


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def plain(colour, size=(64, 48), kind="PNG"):
    return saved(Image.new("RGB", size, colour), kind)


def claiming(width, height):
    """A PNG whose header gives that size. Decoding it would find it damaged."""
    data = plain("red")
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def encoded(data):
    return base64.b64encode(data).decode()


def address(data):
    return data if isinstance(data, str) else f"data:image/png;base64,{encoded(data)}"


def image_url(data):
    return {"type": "image_url", "image_url": {"url": address(data)}}


def text(words):
    return {"type": "text", "text": words}


@contextmanager
def image_host(pages, tls=None):
    """A page is a file, the address that it has moved to, or a function that writes the reply."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            page = pages.get(self.path)
            self.send_response(302 if isinstance(page, str) else 200 if page else 404)
            if isinstance(page, str):
                self.send_header("Location", page)
            with suppress(OSError):
                if callable(page):
                    return page(self)
                self.end_headers()
                self.wfile.write(page if isinstance(page, bytes) else b"")

        def log_message(self, *arguments):
            pass

    class Host(ThreadingHTTPServer):
        connections = 0

        def verify_request(self, request, client_address):
            self.connections += 1
            return True

    with Host(("127.0.0.1", 0), Handler) as host:
        host.name = f"127.0.0.1:{host.server_port}"
        host.url = f"{'https' if tls else 'http'}://{host.name}"
        if tls:
            host.socket = tls.wrap_socket(host.socket, server_side=True)
        threading.Thread(target=host.serve_forever, args=[0.01]).start()
        try:
            yield host
        finally:
            host.shutdown()
